import random

import pytest
import torch

from rdnet_mm.ops.detection.sparse_head import dense_head, flatten_levels, sparse_head
from tests.helpers import EXACT, assert_same_function

pytestmark = pytest.mark.stack


@pytest.mark.parametrize('seed', range(16))
def test_equals_the_dense_head_at_its_positions(seed, device):
    rng = random.Random(seed)
    n, depth, count = (rng.randint(1, limit) for limit in (3, 3, 40))
    shapes = [(n, 4, rng.randint(1, 6), rng.randint(1, 6)) for _ in range(depth)]
    shapes += (6, 4, 3, 3), (6,), (5, 6, 1, 1), (5,)
    inputs = [torch.randn(s, device=device).double().requires_grad_() for s in shapes]
    levels, convs = inputs[:-4], (inputs[-4:-2], inputs[-2:])
    dense = flatten_levels([dense_head(x, *convs) for x in levels])
    positions = torch.randint(dense.shape[1], (n, count), device=device)
    assert_same_function(
        lambda: sparse_head(levels, positions, *convs),
        lambda: torch.take_along_dim(dense, positions[..., None], dim=1),
        inputs,
        **EXACT,
    )
