import pytest
import torch

from benchmarks.activations import saved_bytes
from rdnet_mm.analysis import cost

pytestmark = pytest.mark.stack


def test_peak_memory_counts_what_is_alive_at_once(device):
    def work():
        for _ in range(5):
            torch.ones(2**18, device=device).mul(torch.ones(2**18, device=device))

    assert cost.peak_bytes(work, torch.device(device)) == pytest.approx(3 * 2**20, rel=0.01)


def test_macs_and_saved_bytes_of_a_conv():
    conv, x = torch.nn.Conv2d(4, 6, 3, padding=1), torch.ones(1, 4, 5, 7)
    assert cost.macs(lambda: conv(x)) == 5 * 7 * 4 * 6 * 9
    assert saved_bytes(lambda: conv(x), conv) == x.numel() * 4
