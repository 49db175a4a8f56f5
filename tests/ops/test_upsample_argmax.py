import random

import pytest
import torch

from rdnet_mm.analysis.cost import peak_bytes
from rdnet_mm.ops import upsample_argmax as module
from rdnet_mm.ops.upsample_argmax import upsample_argmax, upsample_argmax_reference
from tests.helpers import EXACT

pytestmark = pytest.mark.stack


@pytest.mark.parametrize('seed', range(16))
def test_equals_the_reference_on_random_shapes(seed, device, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(module, 'CPU_CHUNK', rng.choice([1, 2000, 2**20]))
    logits = torch.randn(7, rng.randint(1, 20), rng.randint(1, 20), device=device).double()
    size = logits.shape[1:] if seed < 2 else (rng.randint(1, 50), rng.randint(1, 50))
    truth = torch.randint(-1, 7, size, device=device) if seed % 3 else None
    args = logits, size, bool(seed % 2), truth
    torch.testing.assert_close(upsample_argmax(*args), upsample_argmax_reference(*args), **EXACT)


def test_the_resized_logits_never_exist():
    logits = torch.randn(150, 32, 32)
    peak = peak_bytes(lambda: upsample_argmax(logits, (600, 600), False, None), logits.device)
    assert peak < 0.1 * 150 * 600 * 600 * 4
