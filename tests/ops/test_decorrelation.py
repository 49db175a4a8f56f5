import pytest
import torch
import torch.nn.functional as F

from rdnet_mm.ops.decorrelation import ensemble_terms
from tests.helpers import EXACT, assert_same_function


@pytest.mark.parametrize('weight', [-0.9, -0.7, 0.0, 0.7])
@pytest.mark.parametrize(('soft', 'smoothing'), [(False, 0), (False, 0.1), (True, 0), (True, 0.1)])
def test_the_loss_is_a_difference_of_cross_entropies(weight, soft, smoothing):
    logits = torch.randn(6, 4, 5, dtype=torch.float64, requires_grad=True)
    target = torch.randn(6, 5).double().softmax(1) if soft else torch.randint(5, (6,))

    def ours():
        fit, distance = ensemble_terms(logits, target, smoothing)
        return fit + weight * distance

    def identity():
        each = [F.cross_entropy(z, target, label_smoothing=smoothing) for z in logits.unbind(1)]
        together = F.cross_entropy(logits.mean(1), target, label_smoothing=smoothing)
        return (1 + weight) * sum(each) - weight * 4 * together

    assert_same_function(ours, identity, [logits], **EXACT)


def test_the_other_reading_uses_the_mean_of_the_probabilities():
    logits = torch.randn(6, 4, 5, dtype=torch.float64, requires_grad=True)
    p = logits.detach().softmax(2).mean(1)
    assert_same_function(
        lambda: ensemble_terms(logits, torch.zeros(6).long(), ensemble='probabilities')[1],
        lambda: sum(F.kl_div(z.log_softmax(1), p, reduction='batchmean') for z in logits.unbind(1)),
        [logits],
        **EXACT,
    )


@pytest.mark.parametrize('ensemble', ['logits', 'probabilities'])
def test_stays_finite_for_huge_half_precision_logits(ensemble):
    logits = (torch.randn(8, 3, 10) * 1e4).half().requires_grad_()
    fit, distance = ensemble_terms(logits, torch.randint(10, (8,)), 0.1, ensemble)
    (fit - 0.7 * distance).backward()
    assert fit.dtype == torch.float32
    assert fit.isfinite() and distance.isfinite() and logits.grad.isfinite().all()
