import random

import pytest
import torch
import torch.nn.functional as F

from rdnet_mm.analysis.cost import macs
from rdnet_mm.ops import winograd
from tests.helpers import EXACT, assert_same_function, relative_error

pytestmark = pytest.mark.stack


@pytest.mark.parametrize('seed', range(24))
def test_equals_the_direct_conv_on_random_shapes(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(winograd, 'CHUNK_TILES', rng.choice([1, 7, 256]))
    shape = [rng.randint(1, limit) for limit in (5, 4, 30, 30)]
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(3, shape[1], 3, 3, dtype=torch.float64, requires_grad=True)
    assert_same_function(
        lambda: winograd.winograd_conv(x, weight),
        lambda: F.conv2d(x, weight, padding=1),
        [x, weight],
        **EXACT,
    )


def test_wide_convs_take_fewer_macs_and_round_about_as_much():
    x, weight, bias = torch.randn(1, 256, 32, 32), torch.randn(256, 256, 3, 3), torch.randn(256)
    exact = F.conv2d(x.double(), weight.double(), bias.double(), padding=1)
    assert relative_error(winograd.conv3x3(x, weight, bias), exact) < 20 * torch.finfo().eps
    assert macs(lambda: winograd.conv3x3(x, weight)) < 0.4 * 32 * 32 * weight.numel()
    with torch.autocast('cpu', torch.bfloat16):
        assert torch.equal(winograd.conv3x3(x, weight), F.conv2d(x, weight, padding=1))
