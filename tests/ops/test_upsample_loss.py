import random

import pytest
import torch

from benchmarks.activations import saved_bytes
from rdnet_mm.ops import upsample_loss
from rdnet_mm.ops.upsample_loss import upsample_cross_entropy, upsample_cross_entropy_reference
from tests.helpers import EXACT, assert_same_function

pytestmark = pytest.mark.stack


@pytest.mark.parametrize('seed', range(24))
def test_equals_the_reference_on_random_shapes(seed, device, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(upsample_loss, 'CPU_CHUNK', rng.choice([1, 2000, 2**20]))
    n, classes = rng.randint(1, 3), rng.randint(1, 9)
    logits = torch.randn(n, classes, rng.randint(1, 20), rng.randint(1, 20), device=device) * 5
    logits = logits.double().requires_grad_()
    labels = torch.randint(classes, (n, rng.randint(1, 50), rng.randint(1, 50)), device=device)
    args = logits, labels, torch.randn_like(labels, dtype=torch.float64).relu(), bool(seed % 2)
    assert_same_function(
        lambda: upsample_cross_entropy(*args)[0],
        lambda: upsample_cross_entropy_reference(*args)[0],
        [logits],
        **EXACT,
    )
    assert torch.equal(upsample_cross_entropy(*args)[1], upsample_cross_entropy_reference(*args)[1])


@pytest.mark.parametrize('dtype', [torch.float16, torch.bfloat16])
def test_half_precision_logits_are_scored_in_float32(dtype, device):
    logits = (torch.randn(2, 5, 8, 8, device=device) * 3000).to(dtype)
    labels = torch.randint(5, (2, 31, 33), device=device)
    args = labels, torch.ones_like(labels).float(), False
    with torch.autocast(device, torch.bfloat16):
        loss, _ = upsample_cross_entropy(logits, *args)
    torch.testing.assert_close(loss, upsample_cross_entropy_reference(logits.float(), *args)[0])


def test_keeps_only_a_gradient_the_size_of_the_logits():
    logits = torch.randn(1, 20, 16, 16, requires_grad=True)
    labels = torch.randint(20, (1, 64, 64))

    def forward():
        return upsample_cross_entropy(logits, labels, labels.float(), False)

    assert saved_bytes(forward, torch.nn.Identity()) == logits.numel() * 4
