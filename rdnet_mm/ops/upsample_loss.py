"""Cross-entropy of logits that are first upsampled to the size of their labels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from rdnet_mm.ops.dispatch import is_tracing, no_autocast, widen
from rdnet_mm.ops.resize import resize_bands

# Upsampled logits alive at once: what a CPU's cache holds, and what keeps a GPU busy.
CPU_CHUNK = 2**20
GPU_CHUNK = 2**25


def upsample_cross_entropy_reference(
    logits: Tensor, labels: Tensor, weights: Tensor, align_corners: bool
) -> tuple[Tensor, Tensor]:
    """Resize `logits` bilinearly and score them against `labels`.

    Args:
        logits: (N, classes, h, w).
        labels: (N, H, W), each in [0, classes).
        weights: (N, H, W), the weight of each pixel's loss; 0 ignores the pixel.

    Returns:
        The weighted sum of the losses, and (N, H, W) booleans: where the label scores highest.
    """
    logits = F.interpolate(logits, labels.shape[1:], mode='bilinear', align_corners=align_corners)
    losses = F.cross_entropy(logits, labels, reduction='none')
    return (losses * weights).sum(), logits.argmax(dim=1) == labels


def upsample_cross_entropy(
    logits: Tensor, labels: Tensor, weights: Tensor, align_corners: bool
) -> tuple[Tensor, Tensor]:
    """`upsample_cross_entropy_reference`, a few rows at a time and in at least float32.

    The full-size logits never exist: all that is kept for backward is the gradient of `logits`.
    A label that only ties for the highest score counts as a miss.
    """
    logits = widen(logits)
    if is_tracing():
        return upsample_cross_entropy_reference(logits, labels, weights, align_corners)
    with no_autocast(logits):
        return _UpsampleCrossEntropy.apply(logits, labels, weights.to(logits.dtype), align_corners)


class _UpsampleCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, labels: Tensor, weights: Tensor, align_corners: bool
    ) -> tuple[Tensor, Tensor]:
        n, classes, h, w = logits.shape
        _, height, width = labels.shape
        like = logits.dtype, logits.device
        chunk = CPU_CHUNK if logits.device.type == 'cpu' else GPU_CHUNK
        chunk_rows = max(1, chunk // (n * classes * width))
        across = resize_bands(w, width, align_corners, width, *like)[0]

        source = logits.permute(2, 0, 1, 3).contiguous()  # rows first, so that a chunk is a slice
        labels, weights = (x.transpose(0, 1).unsqueeze(2) for x in (labels, weights))
        grad = torch.zeros_like(source) if ctx.needs_input_grad[0] else None
        losses = weights.new_empty(weights.shape)
        hits = torch.empty_like(losses, dtype=torch.bool)
        for rows, near, block in resize_bands(h, height, align_corners, chunk_rows, *like):
            wide = source[near, ..., across.columns] @ across.block.T
            scores = (block @ wide.flatten(1)).view(-1, n, classes, width)
            losses[rows], hits[rows] = _score_in_place(scores, labels[rows], weights[rows])
            if grad is not None:
                wide = (block.T @ scores.flatten(1)).view_as(wide)
                grad[near, ..., across.columns] += wide @ across.block

        hits = hits.squeeze(2).transpose(0, 1)
        ctx.mark_non_differentiable(hits)
        ctx.save_for_backward(grad)
        return losses.sum(), hits

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_loss: Tensor, _: Tensor) -> tuple[Tensor, None, None, None]:
        (grad,) = ctx.saved_tensors
        return (grad * grad_loss).permute(1, 2, 0, 3), None, None, None


def _score_in_place(scores: Tensor, labels: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return each pixel's loss and hit, and leave the loss's gradient in `scores`.

    Classes lie along dimension 2, which has size 1 in `labels` and `weights`.
    """
    right = scores.gather(2, labels)
    # With the label struck out, one cheap maximum serves both the softmax and the accuracy.
    best_wrong = scores.scatter_(2, labels, -torch.inf).amax(2, keepdim=True)
    top = torch.maximum(right, best_wrong)
    wrong_mass = scores.sub_(top).exp_().sum(2, keepdim=True)
    mass = wrong_mass + (right - top).exp()
    scores.scatter_(2, labels, -wrong_mass).mul_(weights / mass)
    return (mass.log() + (top - right)) * weights, right > best_wrong
