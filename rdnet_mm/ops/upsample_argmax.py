"""The arg-max of logits that are first resized, without ever holding them at the full size."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rdnet_mm.ops.checking import Example
from rdnet_mm.ops.dispatch import FastOp, no_autocast, widen
from rdnet_mm.ops.resize import resize_bands
from rdnet_mm.ops.upsample_loss import CPU_CHUNK, GPU_CHUNK


def upsample_argmax_reference(logits: Tensor, size: tuple[int, int], align_corners: bool) -> Tensor:
    """(classes, h, w) logits to (H, W) labels."""
    resized = F.interpolate(widen(logits)[None], size, mode='bilinear', align_corners=align_corners)
    return resized[0].argmax(dim=0)


def _torch_form(logits: Tensor, size: tuple[int, int], align_corners: bool) -> Tensor:
    """Resizes a few rows at a time."""
    classes, h, w = logits.shape
    height, width = size
    source = widen(logits).permute(1, 2, 0).contiguous()
    chunk_rows = max((CPU_CHUNK if logits.is_cpu else GPU_CHUNK) // (classes * width), 1)
    labels = logits.new_empty(size, dtype=torch.long)
    plan = resize_bands(h, height, align_corners, chunk_rows, source.dtype, source.device)
    with no_autocast(source):
        for rows, near, block in plan:
            scores = (block @ source[near].flatten(1)).view(1, -1, w, classes).permute(0, 3, 1, 2)
            if w != width:
                wide = len(block), width
                scores = F.interpolate(scores, wide, mode='bilinear', align_corners=align_corners)
            labels[rows] = _argmax(scores[0].permute(1, 2, 0))
    return labels


def _argmax(scores: Tensor) -> Tensor:
    # NumPy's is vectorised, and several times faster than torch's on a CPU.
    return torch.from_numpy(scores.numpy().argmax(-1)) if scores.is_cpu else scores.argmax(-1)


def _kernel_form(logits: Tensor, size: tuple[int, int], align_corners: bool) -> Tensor:
    source = logits.permute(1, 2, 0)[None].contiguous()
    return torch.ops.rdnet_mm.upsample_argmax(source, *size, align_corners)[0]


def _example(make: Example) -> tuple[Any, ...]:
    logits = make.features(37)[0].detach()
    return logits, (2 * logits.shape[1] + 1, 2 * logits.shape[2] + 3), False


upsample_argmax = FastOp(
    'upsample_argmax', upsample_argmax_reference, _torch_form, _example, _kernel_form
)
