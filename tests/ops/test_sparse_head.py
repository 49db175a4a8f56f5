import random

import pytest
import torch

from rdnet_mm.ops.sparse_head import sparse_head, sparse_head_reference
from tests.helpers import EXACT, assert_same_function

pytestmark = pytest.mark.stack


@pytest.mark.parametrize('seed', range(16))
def test_equals_the_reference_where_the_loss_is_sparse(seed, device):
    rng = random.Random(seed)
    n, height, width, most = (rng.randint(1, limit) for limit in (3, 9, 9, 20))
    shapes = (n, 4, height, width), (6, 4, 3, 3), (6,), (5, 6, 1, 1), (5,)
    x, *w = inputs = [torch.randn(s, device=device).double().requires_grad_() for s in shapes]
    touched = torch.zeros(n * height * width, device=device)
    touched[torch.randperm(len(touched))[: rng.randint(0, most)]] = 1
    touched = touched.view(n, 1, height, width)
    assert_same_function(
        lambda: sparse_head(x, w[:2], w[2:], most) * touched,
        lambda: sparse_head_reference(x, w[:2], w[2:]) * touched,
        inputs,
        **EXACT,
    )
