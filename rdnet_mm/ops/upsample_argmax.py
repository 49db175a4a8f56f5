"""The arg-max of logits that are first resized, without ever holding them at the full size."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rdnet_mm.ops.checking import Example
from rdnet_mm.ops.dispatch import FastOp, no_autocast, upcast
from rdnet_mm.ops.resize import resize_bands
from rdnet_mm.ops.upsample_loss import CPU_CHUNK, GPU_CHUNK

#: The label of a pixel that the loss ignores.
UNSCORED = -1


def upsample_argmax_reference(
    logits: Tensor, size: tuple[int, int], align_corners: bool, truth: Tensor | None
) -> tuple[Tensor, Tensor]:
    """(classes, h, w) logits to (H, W) labels, and their summed cross-entropy against `truth`.

    The loss has no gradient, and is 0 if there is no truth.
    """
    batch = upcast(logits)[None]
    resized = F.interpolate(batch, size, mode='bilinear', align_corners=align_corners)
    scores = resized[0].permute(1, 2, 0)
    loss = scores.new_zeros(()) if truth is None else summed_loss(scores, truth)
    return scores.argmax(dim=2), loss


def summed_loss(scores: Tensor, truth: Tensor) -> Tensor:
    """The cross-entropy of (H, W, classes) logits, summed over the pixels that are scored."""
    flat = scores.flatten(0, 1), truth.flatten()
    return F.cross_entropy(*flat, ignore_index=UNSCORED, reduction='sum')


def argmax(scores: Tensor) -> Tensor:
    """Over the last axis. On a CPU, NumPy's is vectorised and several times faster than torch's."""
    return torch.from_numpy(scores.numpy().argmax(-1)) if scores.is_cpu else scores.argmax(-1)


def resized_rows(
    logits: Tensor, size: tuple[int, int], align_corners: bool
) -> Iterator[tuple[slice, Tensor]]:
    """Resize (classes, h, w) logits a few rows at a time, each part as (rows, W, classes)."""
    classes, h, w = logits.shape
    height, width = size
    source = upcast(logits).permute(1, 2, 0).contiguous()
    chunk_rows = max((CPU_CHUNK if logits.is_cpu else GPU_CHUNK) // (classes * width), 1)
    plan = resize_bands(h, height, align_corners, chunk_rows, source.dtype, source.device)
    for rows, near, block in plan:
        with no_autocast(source):
            scores = (block @ source[near].flatten(1)).view(1, -1, w, classes).permute(0, 3, 1, 2)
            if w != width:
                wide = len(block), width
                scores = F.interpolate(scores, wide, mode='bilinear', align_corners=align_corners)
        yield rows, scores[0].permute(1, 2, 0)


def _torch_form(
    logits: Tensor, size: tuple[int, int], align_corners: bool, truth: Tensor | None
) -> tuple[Tensor, Tensor]:
    labels, losses = logits.new_empty(size, dtype=torch.long), [upcast(logits.new_zeros(()))]
    for rows, scores in resized_rows(logits, size, align_corners):
        labels[rows] = argmax(scores)
        if truth is not None:
            losses.append(summed_loss(scores, truth[rows]))
    return labels, torch.stack(losses).sum()


def _kernel_form(
    logits: Tensor, size: tuple[int, int], align_corners: bool, truth: Tensor | None
) -> tuple[Tensor, Tensor]:
    source, kernels = logits.permute(1, 2, 0)[None].contiguous(), torch.ops.rdnet_mm
    labels = kernels.upsample_argmax(source, *size, align_corners)[0]
    if truth is None:
        return labels, logits.new_zeros((), dtype=torch.float32)
    truth = truth[None].contiguous()
    scored = truth.clamp(min=0), (truth != UNSCORED).float()
    return labels, kernels.upsample_cross_entropy(source, *scored, align_corners)[0].sum()


def _example(make: Example) -> tuple[Any, ...]:
    logits = make.features(37)[0].detach()
    size = 2 * logits.shape[1] + 1, 2 * logits.shape[2] + 3
    return logits, size, False, make.integers(38, *size) + UNSCORED


upsample_argmax = FastOp(
    'upsample_argmax', upsample_argmax_reference, _torch_form, _example, _kernel_form
)
