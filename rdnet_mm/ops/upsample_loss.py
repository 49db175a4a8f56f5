"""Cross-entropy of logits that are first upsampled to the size of their labels."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from rdnet_mm.ops.checking import Example
from rdnet_mm.ops.dispatch import FastOp, is_tracing, no_autocast, upcast
from rdnet_mm.ops.resize import resize_bands

# How many upsampled logits exist at a time: few enough for a CPU's cache, or enough to fill a GPU.
CPU_CHUNK = 2**20
GPU_CHUNK = 2**25

_library = torch.library.Library('rdnet_mm', 'FRAGMENT')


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
    size = labels.shape[1:]
    logits = F.interpolate(upcast(logits), size, mode='bilinear', align_corners=align_corners)
    losses = F.cross_entropy(logits, labels, reduction='none')
    return (losses * weights).sum(), logits.argmax(dim=1) == labels


def _torch_form(
    logits: Tensor, labels: Tensor, weights: Tensor, align_corners: bool
) -> tuple[Tensor, Tensor]:
    logits = upcast(logits)
    with no_autocast(logits):
        return _ChunkedLoss.apply(logits, labels, weights.to(logits.dtype), align_corners)


class _ChunkedLoss(torch.autograd.Function):
    """Scores a few rows at a time. All that it keeps for backward is the gradient of `logits`."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, labels: Tensor, weights: Tensor, align_corners: bool
    ) -> tuple[Tensor, Tensor]:
        score = torch.ops.rdnet_mm.chunked_cross_entropy if is_tracing() else _score_chunks
        loss, hits, grad = score(logits, labels, weights, align_corners, logits.requires_grad)
        ctx.mark_non_differentiable(hits)
        ctx.save_for_backward(grad)
        return loss, hits

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_loss: Tensor, _: Tensor) -> tuple[Tensor, None, None, None]:
        (grad,) = ctx.saved_tensors
        return (grad * grad_loss).permute(1, 2, 0, 3), None, None, None


def _score_chunks(
    logits: Tensor, labels: Tensor, weights: Tensor, align_corners: bool, with_grad: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, the hits, and the gradient as (h, N, classes, w), which is empty unless wanted."""
    n, classes, h, w = logits.shape
    hits = labels.new_empty(labels.shape, dtype=torch.bool)
    grad = logits.new_zeros(h if with_grad else 0, n, classes, w)
    if logits.is_meta:
        return logits.new_empty(()), hits, grad
    chunks = upsampled_chunks(logits, labels.shape[1:], align_corners, grad if with_grad else None)
    labels, weights, hits_by_row = map(by_row, (labels, weights, hits))
    losses = weights.new_empty(weights.shape)
    for rows, scores in chunks:
        losses[rows], hits_by_row[rows] = _score_in_place(scores, labels[rows], weights[rows])
    return losses.sum(), hits, grad


def upsampled_chunks(
    logits: Tensor, size: Sequence[int], align_corners: bool, grad: Tensor | None = None
) -> Iterator[tuple[slice, Tensor]]:
    """A few rows at a time of `logits` resized to `size`, as (rows, N, classes, W).

    Args:
        grad: (h, N, classes, w). If it is given, the caller overwrites each chunk with its
            gradient, and that is taken back through the resize and added to `grad`.
    """
    (n, classes, h, w), (height, width) = logits.shape, size
    like = logits.dtype, logits.device
    chunk_rows = max(1, (CPU_CHUNK if logits.is_cpu else GPU_CHUNK) // (n * classes * width))
    across = resize_bands(w, width, align_corners, width, *like)[0]
    source = logits.permute(2, 0, 1, 3).contiguous()  # rows first, so that a chunk is a slice
    for rows, near, block in resize_bands(h, height, align_corners, chunk_rows, *like):
        wide = source[near, ..., across.columns] @ across.block.T
        scores = (block @ wide.flatten(1)).view(-1, n, classes, width)
        yield rows, scores
        if grad is not None:
            wide = (block.T @ scores.flatten(1)).view_as(wide)
            grad[near, ..., across.columns] += wide @ across.block


def by_row(pixels: Tensor) -> Tensor:
    """View (N, H, W) as (H, N, 1, W), the layout of a chunk."""
    return pixels.transpose(0, 1).unsqueeze(2)


def register_chunked(function: Callable[..., Any], schema: str) -> None:
    """Make `function` one op of `torch.ops.rdnet_mm`, or the compiler would unroll its loop."""
    _library.define(schema)
    for key in 'CompositeExplicitAutograd', 'Meta':
        _library.impl(schema.partition('(')[0], function, key)


register_chunked(
    _score_chunks,
    'chunked_cross_entropy(Tensor logits, Tensor labels, Tensor weights, bool align_corners, '
    'bool with_grad) -> (Tensor, Tensor, Tensor)',
)


def _score_in_place(scores: Tensor, labels: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return each pixel's loss and hit, and leave the loss's gradient in `scores`.

    Classes lie along dimension 2, which has size 1 in `labels` and `weights`.
    """
    right = scores.gather(2, labels)
    # With the label's score masked, one cheap maximum serves both the softmax and the accuracy.
    best_wrong = scores.scatter_(2, labels, -torch.inf).amax(2, keepdim=True)
    top = torch.maximum(right, best_wrong)
    wrong_mass = scores.sub_(top).exp_().sum(2, keepdim=True)
    mass = wrong_mass + (right - top).exp()
    scores.scatter_(2, labels, -wrong_mass).mul_(weights / mass)
    return (mass.log() + (top - right)) * weights, right > best_wrong


def _kernel_form(
    logits: Tensor, labels: Tensor, weights: Tensor, align_corners: bool
) -> tuple[Tensor, Tensor]:
    tensors = logits.permute(0, 2, 3, 1), labels, weights.float()
    return _FusedLoss.apply(*(tensor.contiguous() for tensor in tensors), align_corners)


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, labels: Tensor, weights: Tensor, align_corners: bool
    ) -> tuple[Tensor, Tensor]:
        losses, hits, log_sums = torch.ops.rdnet_mm.upsample_cross_entropy(
            logits, labels, weights, align_corners
        )
        ctx.align_corners = align_corners
        ctx.mark_non_differentiable(hits)
        ctx.save_for_backward(logits, labels, weights, log_sums)
        return losses.sum(), hits

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_loss: Tensor, _: Tensor) -> tuple[Tensor, None, None, None]:
        d_logits = torch.ops.rdnet_mm.upsample_cross_entropy_backward(
            *ctx.saved_tensors, grad_loss, None, None, ctx.align_corners
        )
        return d_logits, None, None, None


def loss_example(make: Example) -> tuple[Any, ...]:
    logits = make.features(37, stride=2)
    size = len(logits), 4 * logits.shape[2] + 1, 4 * logits.shape[3] + 3
    return logits, make.integers(37, *size), make.normal(*size).relu(), False


#: The full-size logits never exist, and the arithmetic is in at least float32. A label that only
#: ties for the highest score counts as a miss.
upsample_cross_entropy = FastOp(
    'upsample_cross_entropy',
    upsample_cross_entropy_reference,
    _torch_form,
    loss_example,
    _kernel_form,
)
