import pytest
import timm
import torch

from rdnet_mm.analysis.cka import branch_grams, centred_gram, cka
from rdnet_mm.nn import LCFNet, RDNet
from tests.helpers import TINY, randomise


def between(x, y, batch=None):
    parts = zip(x.split(batch or len(x)), y.split(batch or len(x)), strict=True)
    return float(cka(torch.stack([centred_gram(a), centred_gram(b)]) for a, b in parts)[0, 1])


@pytest.fixture
def related():
    x = torch.randn(600, 12)
    return x, x[:, :6] @ torch.randn(6, 20) + torch.randn(600, 20)


def test_equals_the_unbiased_formula_and_nears_the_plain_one(related):
    def hsic(x, y):
        k, m = ((z @ z.T).double().fill_diagonal_(0) for z in (x, y))
        n = len(k)
        return (k @ m).trace() + k.sum() * m.sum() / (n - 1) / (n - 2) - 2 * (k @ m).sum() / (n - 2)

    x, y = related
    unbiased = hsic(x, y) / (hsic(x, x) * hsic(y, y)).sqrt()
    assert between(x, y) == pytest.approx(float(unbiased), rel=1e-5)
    x, y = x - x.mean(0), y - y.mean(0)
    plain = (x.T @ y).norm() ** 2 / (x.T @ x).norm() / (y.T @ y).norm()
    assert between(x, y, batch=30) == pytest.approx(float(plain), abs=0.03)


def test_ignores_rotation_scale_and_shift_but_not_stretching(related):
    x, y = related
    rotation = torch.linalg.qr(torch.randn(12, 12)).Q
    assert between(7 * x @ rotation + 3, y, 50) == pytest.approx(between(x, y, 50), rel=1e-4)
    assert between(x, 7 * x @ rotation + 3, 50) == pytest.approx(1)
    assert between(x, x * torch.logspace(-2, 2, 12), 50) < 0.6
    assert abs(between(x, torch.randn(600, 9), 50)) < 0.05


@pytest.mark.parametrize(
    ('make', 'branch'),
    [
        (lambda: RDNet(TINY), 'drop_path'),
        (lambda: LCFNet(dict(depths=(1, 2, 1, 1))), 'drop_path'),
        (lambda: timm.create_model('convnext_atto'), 'drop_path'),
        (lambda: timm.create_model('resnet26'), 'bn3'),
        (lambda: timm.create_model('vit_tiny_patch16_224', img_size=64, depth=2), 'drop_path'),
    ],
)
def test_finds_the_features_before_each_shortcut(make, branch):
    model, images, expected = randomise(make()).eval(), torch.randn(5, 3, 64, 64), []
    found = branch_grams(model, images)
    for name, module in model.named_modules():
        if name.rpartition('.')[2].startswith(branch):
            module.register_forward_hook(lambda _m, _i, out: expected.append(centred_gram(out)))
    with torch.no_grad():
        model(images)
    torch.testing.assert_close(found, torch.stack(expected))
