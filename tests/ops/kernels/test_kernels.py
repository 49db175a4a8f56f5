"""Each kernel against its reference. Without a real GPU they run in Triton's interpreter."""

import random
from importlib import import_module

import pytest
import torch
from torch.utils._pytree import tree_map

from rdnet_mm.ops import checking
from rdnet_mm.ops.channel_scale import Scales, scale_channels
from rdnet_mm.ops.dispatch import HALF
from rdnet_mm.ops.layer_norm import layer_norm
from rdnet_mm.ops.mixer import MixerWeights, mix
from rdnet_mm.ops.registry import fast_ops
from rdnet_mm.ops.upsample_argmax import upsample_argmax
from rdnet_mm.ops.upsample_loss import upsample_cross_entropy
from tests.helpers import relative_error

pytestmark = pytest.mark.gpu
OPS = {name: op for name, op in fast_ops().items() if op.kernel_form}
DTYPES = [*HALF, torch.float32]


@pytest.fixture(autouse=True)
def _tiles_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(import_module('rdnet_mm.ops.kernels.common'), 'TILE_GROWTH', 1)


def features(*shape, dtype):
    x = torch.randn(shape, device='cuda').to(dtype)
    return x.contiguous(memory_format=torch.channels_last).requires_grad_()


def parameter(*shape):
    return (
        torch.randn(shape, device='cuda') / torch.Size(shape[1:]).numel() ** 0.5
    ).requires_grad_()


def assert_agrees(op, args, dtype):
    """No result or gradient is further from the float64 truth than rounding to `dtype` explains."""
    exact = tree_map(checking._in_float64, args)
    with torch.autocast('cuda', dtype if dtype in HALF else None, dtype in HALF):
        got, usual = (checking.results(form, args) for form in (op.kernel_form, op.reference))
    unit = torch.finfo(dtype).eps if dtype in HALF else 1e-5
    for ours, plain, truth in zip(got, usual, checking.results(op.reference, exact), strict=True):
        if not truth.is_floating_point():
            assert torch.equal(ours, truth)
        else:
            assert relative_error(ours, truth) <= 1.5 * relative_error(plain, truth) + unit


@pytest.mark.parametrize('dtype', DTYPES)
@pytest.mark.parametrize('shape', [(1, 3, 1, 1), (2, 37, 5, 7), (3, 264, 3, 5), (1, 2056, 1, 3)])
def test_layer_norm(shape, dtype):
    x = (features(*shape, dtype=dtype) + 3).detach().requires_grad_()
    assert_agrees(layer_norm, (x, parameter(shape[1]), parameter(shape[1]), 1e-6), dtype)


@pytest.mark.parametrize('dtype', HALF)
@pytest.mark.parametrize(
    ('shape', 'hidden', 'growth', 'dilation'),
    [((1, 7, 3, 1), 19, 5, 1), ((3, 12, 7, 13), 72, 24, 2), ((1, 256, 5, 7), 40, 264, 1)],
)
def test_mix(shape, hidden, growth, dilation, dtype):
    channels = shape[1]
    shapes = (channels, 1, 7, 7), (channels,), (hidden, channels, 1, 1), (growth, hidden, 1, 1)
    weights = MixerWeights(*(parameter(*size) for s in shapes for size in (s, s[:1])))
    assert_agrees(mix, (features(*shape, dtype=dtype), weights, dilation, 1e-6), dtype)


def test_the_kernels_gelu_is_the_exact_one():
    """With the identity for a weight, its results round as those of `F.gelu` do."""
    x = torch.linspace(-4, 6, 1600, device='cuda').half().view(-1, 16)
    zero, identity = x.new_zeros(16), torch.eye(16, device='cuda').half()
    exact = x.double().requires_grad_()
    expected = torch.nn.functional.gelu(exact)
    (slope,) = torch.autograd.grad(expected.sum(), exact)
    got = torch.ops.rdnet_mm.gelu_linear(x, zero, identity, zero)
    got_slope, _ = torch.ops.rdnet_mm.gelu_linear_backward(torch.ones_like(x), x, zero, identity)
    # This is half a unit of float16. The tanh approximation is out by up to 5e-4.
    rounding = dict(rtol=2**-11, atol=1e-6, check_dtype=False)
    torch.testing.assert_close((got, got_slope), (expected.detach(), slope), **rounding)


@pytest.mark.parametrize('dtype', DTYPES)
@pytest.mark.parametrize('present', [(1, 1, 1), (0, 1, 0), (1, 0, 0), (0, 0, 1)])
@pytest.mark.parametrize('shape', [(2, 5, 1, 1), (3, 104, 17, 19)])
def test_scale_channels(shape, present, dtype):
    (gate, gamma, keep), (count, channels) = present, shape[:2]
    scales = Scales(
        parameter(channels, channels, 1, 1) if gate else None,
        (parameter(channels) * 3).detach().requires_grad_() if gate else None,  # some saturate
        parameter(channels) if gamma else None,
        torch.arange(count, device='cuda') * 1.25 if keep else None,
    )
    assert_agrees(scale_channels, (features(*shape, dtype=dtype), scales), dtype)


@pytest.mark.parametrize('others', [8, 3])
def test_scale_channels_reads_its_gradient_from_a_concatenation(others):
    x, gamma = features(2, 16, 5, 7, dtype=torch.float32), parameter(16)
    old, direction = (features(2, c, 5, 7, dtype=torch.float32) for c in (others, 16 + others))
    gradients = [
        torch.autograd.grad(
            torch.cat([old, form(x, Scales(None, None, gamma, None))], 1), [x, gamma], direction
        )
        for form in (scale_channels.kernel_form, scale_channels.reference)
    ]
    torch.testing.assert_close(*gradients)


#: The logits' size and the labels'. They cover one pixel, shrinking, and more than one tile.
RESIZES = [((1, 1), (3, 4)), ((3, 5), (1, 1)), ((7, 19), (3, 8)), ((3, 18), (11, 73))]


@pytest.mark.parametrize('dtype', DTYPES)
@pytest.mark.parametrize('align', [False, True])
@pytest.mark.parametrize(('source', 'size'), RESIZES)
def test_upsampled_scores(source, size, align, dtype):
    classes = random.Random(str([source, align, dtype])).choice([2, 17, 35])
    logits = features(2, classes, *source, dtype=dtype)
    labels = torch.randint(classes, (2, *size), device='cuda')
    weights = torch.rand(2, *size, device='cuda') * (labels != 0)
    weights[0, 0, 0] = 1
    assert_agrees(upsample_cross_entropy, (logits, labels, weights, align), dtype)
    assert_agrees(
        upsample_argmax, (logits[0].detach(), size, align, labels[0] - (weights[0] == 0) * 1), dtype
    )


def test_upsampled_scores_of_huge_and_equal_logits():
    logits = (features(1, 5, 3, 3, dtype=torch.float16) * 3000).detach().requires_grad_()
    labels, weights = torch.randint(5, (1, 9, 11), device='cuda'), torch.ones(1, 9, 11).cuda()
    assert_agrees(upsample_cross_entropy, (logits, labels, weights, False), torch.float16)
    equal = torch.zeros(1, 40, 3, 3, device='cuda')
    loss, hits = upsample_cross_entropy.kernel_form(equal, labels, weights, False)
    assert float(loss) == pytest.approx(99 * torch.tensor(40.0).log().item()) and not hits.any()
    assert not upsample_argmax.kernel_form(equal[0], (9, 11), False, None)[0].any()


@pytest.mark.parametrize('name', OPS)
def test_passes_the_check_of_its_first_use(name, monkeypatch):
    monkeypatch.undo()
    for dtype in OPS[name].dtypes:
        verdict = checking.compare(OPS[name], OPS[name].kernel_form, torch.device('cuda'), dtype)
        assert verdict.problem is None
