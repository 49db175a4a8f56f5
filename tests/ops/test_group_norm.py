import pytest
import torch

from rdnet_mm.ops.group_norm import group_norm
from tests.helpers import EXACT, assert_same_function


@pytest.mark.stack
@pytest.mark.parametrize('layout', [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(('shape', 'groups'), [((2, 6, 5, 7), 1), ((3, 6, 1, 2), 3)])
def test_equals_torchs(shape, groups, layout, device):
    x, gain, shift = (
        torch.randn(size, dtype=torch.float64, device=device) + 5 for size in (shape, 6, 6)
    )
    x = x.contiguous(memory_format=layout)
    inputs = [tensor.requires_grad_() for tensor in (x, gain, shift)]
    assert_same_function(
        lambda: group_norm(x, groups, gain, shift, 1e-5),
        lambda: torch.nn.functional.group_norm(x.contiguous(), groups, gain, shift, 1e-5),
        inputs,
        **EXACT,
    )
