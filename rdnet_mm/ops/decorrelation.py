"""LCFNet's loss: each sub-network's cross-entropy, and its distance from the ensemble."""

import math

import torch.nn.functional as F
from torch import Tensor

from rdnet_mm.ops.dispatch import upcast


def ensemble_terms(
    logits: Tensor, target: Tensor, smoothing: float = 0.0, ensemble: str = 'logits'
) -> tuple[Tensor, Tensor]:
    """Return Σᵢ CE(zᵢ, y) and Σᵢ KL(p ‖ softmax(zᵢ)), in at least float32.

    The loss is the first plus λ times the second. The ensemble's prediction p is a constant: with
    a gradient through it, the loss has no lower bound for λ < 0.

    Args:
        logits: (B, n, classes), of n sub-networks.
        target: (B,) class indices, or (B, classes) probabilities.
        ensemble: p is the softmax of the mean 'logits', or the mean of the 'probabilities'.
    """
    logits = upcast(logits)
    batch, count, _ = logits.shape
    if target.is_floating_point():
        target = target.to(logits.dtype)
    cross_entropy = F.cross_entropy(
        logits.flatten(0, 1),
        target.repeat_interleave(count, dim=0),
        reduction='sum',
        label_smoothing=smoothing,
    )
    log_q = logits.log_softmax(dim=2)
    if ensemble == 'logits':
        log_p = logits.detach().mean(dim=1, keepdim=True).log_softmax(dim=2)
    else:
        log_p = log_q.detach().logsumexp(dim=1, keepdim=True) - math.log(count)
    return cross_entropy / batch, (log_p.exp() * (log_p - log_q)).sum() / batch
