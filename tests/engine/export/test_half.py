from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from mmengine.config import Config

from rdnet_mm.engine.build import model_of
from rdnet_mm.engine.export.graphs import GraphOptions, export_graph
from rdnet_mm.errors import UserError
from tests.helpers import ROOT, randomise
from tests.runtimes import RUNTIMES


def classifier(stem_gain):
    """A one-stage RDNet whose first norm sees values of about `stem_gain`."""
    cfg = Config.fromfile(ROOT / 'configs/demo/cls.py')
    cfg.model.backbone.update(out_indices=(0,), in_channels=4)
    cfg.model.head.in_channels = 48
    model = randomise(model_of(cfg)).requires_grad_(False).eval()
    model.backbone.stem.conv.weight *= stem_gain
    return cfg, model


def export_half(cfg, model):
    return export_graph(cfg, model, {}, Path('half.onnx'), GraphOptions((32, 32), half=True))


def test_weights_are_halved_and_a_norm_takes_values_whose_squares_overflow():
    cfg, model = classifier(stem_gain=3000)
    export_half(cfg, model)
    file = onnx.shape_inference.infer_shapes(onnx.load('half.onnx'), strict_mode=True).graph
    types = {value.name: value.type.tensor_type.elem_type for value in file.value_info}
    types |= {weight.name: weight.data_type for weight in file.initializer}
    for operator, wanted in ('Conv', 'FLOAT16'), ('LayerNormalization', 'FLOAT'):
        inputs = [name for node in file.node if node.op_type == operator for name in node.input]
        assert {onnx.TensorProto.DataType.Name(types[name]) for name in inputs} == {wanted}
    stored = sum(len(weight.raw_data) for weight in file.initializer)
    assert stored < 2.2 * sum(parameter.numel() for parameter in model.parameters())
    images = torch.randn(2, 4, 32, 32)
    for load in RUNTIMES.values():
        np.testing.assert_allclose(load('half.onnx')(images)[0], model(images), atol=5e-3)


def test_activations_that_overflow_are_refused():
    cfg, model = classifier(stem_gain=50_000)
    assert model.backbone.stem.conv.weight.half().isfinite().all()
    with pytest.raises(UserError, match=r'not kept.*without --half'):
        export_half(cfg, model)
    assert not list(Path().iterdir())
