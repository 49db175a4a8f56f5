import pytest
import torch
from torch import nn

from benchmarks.activations import saved_bytes
from rdnet_mm.ops.dense import grow, grow_reference
from tests.helpers import EXACT, assert_same_function

pytestmark = pytest.mark.stack


def layers():
    return nn.ModuleList(nn.Conv2d(channels, 3, 3, padding=1) for channels in (4, 7, 10))


@pytest.mark.parametrize('shape', [(2, 4, 5, 7), (1, 4, 1, 1)])
def test_equals_the_reference(shape, device):
    convs = layers().to(device, torch.float64)
    x = torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)
    assert_same_function(
        lambda: grow(x, convs, 13),
        lambda: grow_reference(x, convs),
        [x, *convs.parameters()],
        **EXACT,
    )


def test_all_layers_save_one_buffer():
    convs, x = layers(), torch.randn(2, 4, 8, 8, requires_grad=True)
    channel = x[:, 0].numel() * 4
    assert saved_bytes(lambda: grow(x, convs, 13), convs) == 13 * channel
    assert saved_bytes(lambda: grow_reference(x, convs), convs) == (4 + 7 + 10) * channel


def test_editing_the_result_in_place_cannot_spoil_the_gradients_unnoticed():
    out = grow(torch.randn(2, 4, 8, 8), layers(), 13)
    with pytest.raises(RuntimeError, match='modified by an inplace operation'):
        out.relu_().sum().backward()
