"""Predictions in bfloat16 crash `CocoMetric` and the visualizers, since NumPy has no such type."""

from typing import Any

from mmengine.structures import BaseDataElement
from torch import Tensor, nn

from rdnet_mm.ops.dispatch import widen


def widen_predictions(model: nn.Module) -> None:
    model.register_forward_hook(lambda _module, _inputs, outputs: _widen_samples(outputs))


def _widen_samples(value: Any) -> None:
    if isinstance(value, list):
        for sample in value:
            _widen_samples(sample)
    elif isinstance(value, BaseDataElement):
        for name, field in list(value.items()):
            if isinstance(field, Tensor) and field.is_floating_point():
                setattr(value, name, widen(field))
            else:
                _widen_samples(field)
