"""Cross-entropy and the Dice loss, of logits that are first upsampled to the size of their labels.

A class's Dice score is 2 * overlap / area. Its overlap is the sum of its probabilities over its own
pixels. Its area is their sum over all pixels, plus the number of its own. A pixel's gradient needs
these sums of the whole batch, so backward interpolates the logits a second time.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from rdnet_mm.ops.checking import Example
from rdnet_mm.ops.dispatch import FastOp, is_tracing, no_autocast, upcast
from rdnet_mm.ops.upsample_loss import (
    by_row,
    loss_example,
    register_chunked,
    upsample_cross_entropy_reference,
    upsampled_chunks,
)


def dice_loss(logits: Tensor, labels: Tensor, counted: Tensor) -> Tensor:
    """One minus the mean Dice score of the classes that have a counted pixel, or 0 if none has.

    Args:
        logits: (N, classes, H, W).
        labels: (N, H, W), each in [0, classes).
        counted: (N, H, W) booleans.
    """
    odds = upcast(logits).softmax(1) * counted[:, None]
    truth = torch.zeros_like(odds).scatter_(1, labels[:, None], counted[:, None].to(odds.dtype))
    sums = torch.stack([x.sum((0, 2, 3)) for x in (odds * truth, odds + truth)])
    return _from_sums(sums, labels, counted)


def _from_sums(sums: Tensor, labels: Tensor, counted: Tensor) -> Tensor:
    """The loss, from the (2, classes) overlaps and areas."""
    overlap, area = sums
    present = area.new_zeros(len(area) + 1)  # uncounted pixels mark the first entry
    present = present.index_fill_(0, ((labels + 1) * counted).flatten(), 1)[1:]
    losses = (1 - 2 * overlap / area.clamp(min=1)) * present
    return losses.sum() / present.sum().clamp(min=1)


def upsample_dice_reference(
    logits: Tensor, labels: Tensor, weights: Tensor, align_corners: bool
) -> tuple[Tensor, Tensor]:
    """`upsample_cross_entropy_reference`, whose first result is here (cross-entropy, Dice loss).

    In the Dice loss, all pixels with a positive weight count alike.
    """
    loss, hits = upsample_cross_entropy_reference(logits, labels, weights, align_corners)
    size = labels.shape[1:]
    logits = F.interpolate(upcast(logits), size, mode='bilinear', align_corners=align_corners)
    return torch.stack([loss, dice_loss(logits, labels, weights > 0)]), hits


def _torch_form(
    logits: Tensor, labels: Tensor, weights: Tensor, align_corners: bool
) -> tuple[Tensor, Tensor]:
    logits = upcast(logits)
    loss, sums, hits = _ChunkedSums.apply(logits, labels, weights.to(logits.dtype), align_corners)
    return torch.stack([loss, _from_sums(sums, labels, weights > 0)]), hits


class _ChunkedSums(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, labels: Tensor, weights: Tensor, align_corners: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        score = torch.ops.rdnet_mm.chunked_dice if is_tracing() else _sum_chunks
        with no_autocast(logits):
            loss, sums, hits = score(logits, labels, weights, align_corners)
        ctx.align_corners = align_corners
        ctx.mark_non_differentiable(hits)
        ctx.save_for_backward(logits, labels, weights)
        return loss, sums, hits

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, slopes: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        derive: Any = torch.ops.rdnet_mm.chunked_dice_backward if is_tracing() else _derive_chunks
        with no_autocast(grad):
            d_logits = derive(*ctx.saved_tensors, grad, slopes, ctx.align_corners)
        return d_logits.permute(1, 2, 0, 3), None, None, None


def _sum_chunks(
    logits: Tensor, labels: Tensor, weights: Tensor, align_corners: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The summed cross-entropy, the (2, classes) overlaps and areas, and the hits."""
    loss, sums = logits.new_zeros(()), logits.new_zeros(2, logits.shape[1])
    hits = labels.new_empty(labels.shape, dtype=torch.bool)
    if logits.is_meta:
        return loss, sums, hits
    for rows, scores in upsampled_chunks(logits, labels.shape[1:], align_corners):
        label, weight = by_row(labels)[rows], by_row(weights)[rows]
        right = scores.gather(2, label)
        best_wrong = scores.scatter_(2, label, -torch.inf).amax(2, keepdim=True)
        by_row(hits)[rows] = right > best_wrong
        top = torch.maximum(right, best_wrong)
        right_mass = (right - top).exp()
        mass = scores.sub_(top).exp_().sum(2, keepdim=True) + right_mass
        loss += ((mass.log() + (top - right)) * weight).sum()
        counted = (weight > 0).to(scores.dtype)
        own = right_mass / mass * counted
        sums[1] += scores.mul_(counted / mass).scatter_(2, label, own + counted).sum((0, 1, 3))
        sums[0] += scores.zero_().scatter_(2, label, own).sum((0, 1, 3))
    return loss, sums, hits


def _derive_chunks(
    logits: Tensor, labels: Tensor, weights: Tensor, grad: Tensor, slopes: Tensor, align: bool
) -> Tensor:
    """The (h, N, classes, w) gradient of `logits`, from those of `_sum_chunks`' loss and sums."""
    n, classes, h, w = logits.shape
    d_logits = logits.new_zeros(h, n, classes, w)
    if logits.is_meta:
        return d_logits
    of_overlap, of_area = slopes
    for rows, scores in upsampled_chunks(logits, labels.shape[1:], align, d_logits):
        label, weight = by_row(labels)[rows], by_row(weights)[rows]
        counted, weight = weight > 0, weight * grad
        odds = scores.softmax(2)
        own = odds.gather(2, label) * of_overlap[label] * counted
        torch.mul(odds, of_area[:, None], out=scores).mul_(counted)
        mean = scores.sum(2, keepdim=True) + own  # what the softmax's backward subtracts
        scores.addcmul_(odds, weight - mean).scatter_add_(2, label, own - weight)
    return d_logits


register_chunked(
    _sum_chunks,
    'chunked_dice(Tensor logits, Tensor labels, Tensor weights, bool align_corners) '
    '-> (Tensor, Tensor, Tensor)',
)
register_chunked(
    _derive_chunks,
    'chunked_dice_backward(Tensor logits, Tensor labels, Tensor weights, Tensor grad, '
    'Tensor slopes, bool align) -> Tensor',
)


def _kernel_form(
    logits: Tensor, labels: Tensor, weights: Tensor, align_corners: bool
) -> tuple[Tensor, Tensor]:
    tensors = logits.permute(0, 2, 3, 1), labels, weights.float()
    loss, sums, hits = _FusedSums.apply(*(tensor.contiguous() for tensor in tensors), align_corners)
    return torch.stack([loss, _from_sums(sums, labels, weights > 0)]), hits


class _FusedSums(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, labels: Tensor, weights: Tensor, align_corners: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        ops, inputs = torch.ops.rdnet_mm, (logits, labels, weights)
        losses, hits, log_sums = ops.upsample_cross_entropy(*inputs, align_corners)
        row_sums = ops.upsample_class_sums(*inputs, log_sums, align_corners)
        ctx.align_corners = align_corners
        ctx.mark_non_differentiable(hits)
        ctx.save_for_backward(*inputs, log_sums)
        return losses.sum(), row_sums.sum(0), hits

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, slopes: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        ops, slopes, align = torch.ops.rdnet_mm, slopes.contiguous(), ctx.align_corners
        logits, labels, weights, log_sums = ctx.saved_tensors
        means = ops.upsample_mean_slopes(logits, labels, log_sums, slopes, align)
        d_logits = ops.upsample_cross_entropy_backward(
            logits, labels, weights, log_sums, grad, slopes, means, align
        )
        return d_logits, None, None, None


def _example(make: Example) -> tuple[Any, ...]:
    """The weights are scaled down, or the cross-entropy would hide an error in the Dice loss."""
    logits, labels, weights, align_corners = loss_example(make)
    return logits, labels, weights / weights.sum() / 16, align_corners


#: As with `upsample_cross_entropy`, the full-size logits never exist.
upsample_dice = FastOp(
    'upsample_dice', upsample_dice_reference, _torch_form, _example, _kernel_form
)
