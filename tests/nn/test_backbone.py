"""The conventions that both networks follow."""

from copy import deepcopy
from functools import partial

import pytest
import torch

from rdnet_mm.errors import UserError
from rdnet_mm.nn import LCFNet, RDNet
from tests.helpers import EXACT, TINY, randomise

pytestmark = pytest.mark.stack
SLIM = dict(widths=(16, 32, 48, 64), depths=(2, 2, 2, 1), stem_channels=8)


@pytest.fixture(params=[partial(RDNet, TINY), partial(LCFNet, SLIM)], ids=['rdnet', 'lcfnet'])
def build(request):
    return request.param


def test_outputs_are_contiguous_and_as_reported(build, device):
    model = build(out_indices=(0, 2, -1), in_channels=5).to(device)
    outputs = model(torch.randn(2, 5, 64, 96, device=device))
    assert isinstance(outputs, tuple) and model.out_strides == (4, 16, 32)
    for out, channels, stride in zip(outputs, model.out_channels, model.out_strides, strict=True):
        assert out.shape == (2, channels, 64 // stride, 96 // stride) and out.is_contiguous()


@pytest.mark.parametrize('size', [(1, 1), (3, 50), (31, 33), (97, 5)])
def test_any_image_size_works(build, size):
    assert build().eval()(torch.randn(1, 3, *size))[0].isfinite().all()


@pytest.mark.parametrize('out_indices', [(3,), (0, 1)])
def test_every_parameter_gets_a_gradient(build, out_indices):
    model = build(out_indices=out_indices)
    sum(out.sum() for out in model(torch.randn(2, 3, 64, 64))).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize(('frozen', 'depth'), [(-1, -1), (0, 0), (4, 99)])
def test_frozen_stages_neither_learn_nor_track_statistics(build, frozen, depth):
    model = build(frozen_stages=frozen)
    before = deepcopy(model.state_dict())
    assert model.train() is model
    model(torch.randn(2, 3, 64, 64))
    for name, parameter in model.named_parameters():
        assert parameter.requires_grad == (model.get_layer_depth(name)[0] > depth)
    for name, buffer in model.named_buffers():
        assert torch.equal(buffer, before[name]) == (model.get_layer_depth(name)[0] <= depth)


def test_norm_eval_fixes_the_statistics(build):
    model = build(norm=torch.nn.BatchNorm2d, norm_eval=True).train()
    model(torch.randn(2, 3, 64, 64))
    assert {int(v) for k, v in model.named_buffers() if 'num_batches' in k} == {0}


def test_checkpointing_changes_neither_gradients_nor_statistics(build):
    plain = randomise(build(drop_path_rate=0.5, frozen_stages=1)).double()
    saving = deepcopy(plain)
    saving.with_cp = True
    x = torch.randn(4, 3, 64, 64).double()
    for model in plain, saving:
        torch.manual_seed(1)
        model(x)[0].square().sum().backward()
    torch.testing.assert_close(saving.state_dict(), plain.state_dict(), **EXACT)
    gradients = [[p.grad for p in m.parameters() if p.requires_grad] for m in (saving, plain)]
    torch.testing.assert_close(*gradients, **EXACT)


@pytest.mark.parametrize('stride', [8, 16])
@pytest.mark.parametrize(
    'make',
    # Pooling over space, for attention or in a shortcut, sees other pixels once dilated.
    [partial(RDNet, dict(TINY, ese=False)), partial(LCFNet, dict(SLIM, se=False, resnet_d=False))],
)
def test_dilation_computes_the_strided_result_at_every_offset(make, stride):
    strided, dilated = randomise(make()).eval(), make(output_stride=stride).eval()
    dilated.load_state_dict(strided.state_dict())
    x, step = torch.randn(1, 3, 96, 128), 32 // stride
    (dense,) = dilated(x)
    assert dense.shape[2:] == (96 // stride, 128 // stride) and dilated.out_strides == (stride,)
    torch.testing.assert_close(dense[..., ::step, ::step], strided(x)[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    'options',
    [
        dict(out_indices=(4,)),
        dict(out_indices=(2, 1)),
        dict(out_indices=()),
        dict(frozen_stages=5),
        dict(output_stride=4),
        dict(drop_path_rate=1.0),
    ],
)
def test_a_bad_argument_is_named(build, options):
    with pytest.raises(UserError, match=next(iter(options))):
        build(**options)
