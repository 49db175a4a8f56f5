import random
from importlib import import_module

import pytest
import torch
import torch.nn.functional as F

from benchmarks.activations import saved_bytes
from rdnet_mm.ops import upsample_loss
from rdnet_mm.ops.upsample_dice import upsample_dice
from tests.helpers import EXACT, assert_same_function

pytestmark = pytest.mark.stack


def by_definition(logits, labels, weights, align):
    logits = F.interpolate(logits, labels.shape[1:], mode='bilinear', align_corners=align)
    entropy = (F.cross_entropy(logits, labels, reduction='none') * weights).sum()
    odds, truth = logits.softmax(1).permute(0, 2, 3, 1)[weights > 0], labels[weights > 0]
    scores = [
        2 * odds[truth == c, c].sum() / (odds[:, c].sum() + (truth == c).sum())
        for c in truth.unique()
    ]
    return torch.stack([entropy, 1 - torch.stack(scores).mean()])


def random_case(rng, classes, side, device, dtype):
    """The last class is absent, and half of the pixels are ignored."""
    n = rng.randint(1, 3)
    logits = torch.randn(n, classes, rng.randint(1, side), rng.randint(1, 20), device=device) * 3
    size = n, rng.randint(1, 2 * side), rng.randint(1, 80)
    labels = torch.randint(classes - 1, size, device=device)
    weights = torch.randn(size, device=device, dtype=dtype).relu()
    weights[0, 0, 0] = 1
    return logits.to(dtype).requires_grad_(), labels, weights / weights.sum(), rng.random() < 0.5


@pytest.mark.parametrize('form', ['reference', 'torch_form'])
@pytest.mark.parametrize('seed', range(12))
def test_equals_the_definition(form, seed, device, monkeypatch):
    rng, form = random.Random(seed), getattr(upsample_dice, form)
    monkeypatch.setattr(upsample_loss, 'CPU_CHUNK', rng.choice([1, 2000, 2**20]))
    args = random_case(rng, rng.randint(2, 9), 20, device, torch.float64)
    assert_same_function(lambda: form(*args)[0], lambda: by_definition(*args), args[:1], **EXACT)
    assert torch.equal(form(*args)[1], upsample_loss.upsample_cross_entropy_reference(*args)[1])


@pytest.mark.gpu
@pytest.mark.parametrize(('seed', 'classes'), [(0, 2), (1, 17), (2, 35), (5, 5)])
def test_the_kernels_equal_the_definition(seed, classes, monkeypatch):
    monkeypatch.setattr(import_module('rdnet_mm.ops.kernels.common'), 'TILE_GROWTH', 1)
    args = random_case(random.Random(seed), classes, 3, 'cuda', torch.float32)
    assert_same_function(
        lambda: upsample_dice.kernel_form(*args)[0],
        lambda: by_definition(*args),
        args[:1],
        rtol=1e-4,
        atol=1e-7,
    )


def test_no_labels_give_no_loss_and_no_gradient(device):
    logits = (torch.randn(1, 3, 4, 4, device=device) * 3000).requires_grad_()
    labels = torch.zeros(1, 9, 9, dtype=torch.long, device=device)
    losses, _ = upsample_dice(logits, labels, labels.float(), False)
    assert not losses.any() and not torch.autograd.grad(losses.sum(), logits)[0].any()


def test_keeps_nothing_the_size_of_the_upsampled_logits():
    logits = torch.randn(1, 150, 16, 16, requires_grad=True)
    labels = torch.randint(150, (1, 64, 64))
    kept = saved_bytes(
        lambda: upsample_dice(logits, labels, labels.float(), False), torch.nn.Identity()
    )
    assert kept < 150 * labels.numel() * 4 / 10


@pytest.mark.skipif(torch.__version__ < '2.5', reason='--compile needs torch 2.5')
def test_compiles_as_one_graph():
    args = random_case(random.Random(0), 4, 9, 'cpu', torch.float64)
    compiled = torch.compile(upsample_dice, backend='aot_eager', fullgraph=True)
    assert_same_function(
        lambda: compiled(*args)[0], lambda: by_definition(*args), args[:1], **EXACT
    )
