import random

import pytest
import torch

from rdnet_mm.ops.resize import resize_taps, resize_taps_reference
from rdnet_mm.ops.upsample_conv import upsample_conv, upsample_conv_reference
from tests.helpers import EXACT, assert_same_function, relative_error

pytestmark = pytest.mark.stack


@pytest.mark.parametrize('seed', range(24))
@pytest.mark.parametrize('exporting', [False, True])
def test_equals_the_reference_on_random_shapes(seed, exporting, device, monkeypatch):
    monkeypatch.setattr('rdnet_mm.ops.upsample_conv.is_exporting', lambda: exporting)
    rng = random.Random(seed)
    n, align = rng.randint(1, 3), bool(seed % 2)
    sizes = [(rng.randint(1, 70), rng.randint(1, 70)) for _ in range(rng.randint(1, 4))]
    sizes += sizes[:1] * (seed % 3 == 0)

    def tensor(*shape):
        return torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)

    levels = [tensor(n, rng.randint(1, 5), *size) for size in sizes]
    weight, bias = tensor(4, sum(x.shape[1] for x in levels), 3, 3), tensor(4)
    assert_same_function(
        lambda: upsample_conv(levels, weight, bias, align),
        lambda: upsample_conv_reference(levels, weight, bias, align),
        [*levels, weight, bias],
        **EXACT,
    )


def test_rounds_like_the_reference_under_autocast(device):
    levels = [torch.randn(2, 16, 37 // s, 29 // s, device=device) for s in (1, 2, 4)]
    weight = torch.randn(16, 48, 3, 3, device=device, requires_grad=True)
    exact = upsample_conv_reference(levels, weight, None, False)
    with torch.autocast(device, torch.bfloat16):
        out = upsample_conv(levels, weight, None, False)
    assert out.dtype == torch.bfloat16
    assert relative_error(out, exact) < 2**-7
    gradients = [torch.autograd.grad(x.float().square().sum(), weight)[0] for x in (out, exact)]
    assert relative_error(*gradients) < 2**-7


@pytest.mark.parametrize(('source', 'target'), [(1, 5), (7, 13), (40, 90), (9, 4), (3, 1)])
@pytest.mark.parametrize('align', [False, True])
@pytest.mark.parametrize('taps', [1, 3])
def test_the_matrix_product_equals_the_reference(source, target, align, taps, device):
    x = torch.randn(2, taps * source, 5, dtype=torch.float64, device=device, requires_grad=True)
    assert_same_function(
        lambda: resize_taps(x, target, align, taps),
        lambda: resize_taps_reference(x, target, align, taps),
        [x],
        **EXACT,
    )
