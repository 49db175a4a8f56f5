"""Arithmetic on (x1, y1, x2, y2) boxes, which rounds as mmdet's does and never stalls a GPU."""

from collections.abc import Sequence
from math import log

import torch
from torch import Tensor

from rdnet_mm.ops.checking import Example
from rdnet_mm.ops.transfer import upload

#: The smallest area that an overlap is divided by.
SMALLEST_AREA = 1e-6
#: Decoding scales a prior's width and height by at most this factor (mmdet's `wh_ratio_clip`).
LARGEST_RATIO = 1000 / 16


def sides(boxes: Tensor) -> Tensor:
    """(..., 4) boxes to (..., 2) widths and heights."""
    return boxes[..., 2:] - boxes[..., :2]


def areas(boxes: Tensor) -> Tensor:
    return torch.mul(*sides(boxes).unbind(-1))


def intersections(first: Tensor, second: Tensor) -> Tensor:
    """The (M, K) areas that each of (M, 4) boxes shares with each of (K, 4)."""
    a, b = first.T[:, :, None], second.T.contiguous()[:, None]
    width, height = torch.minimum(a[2:], b[2:]).sub_(torch.maximum(a[:2], b[:2])).clamp_(min=0)
    return width * height


def iou(first: Tensor, second: Tensor) -> Tensor:
    """The (M, K) intersections over unions of (M, 4) and (K, 4) boxes."""
    shared = intersections(first, second)
    union = (areas(first)[:, None] + areas(second)).sub_(shared)
    return shared.div_(union.clamp_(min=SMALLEST_AREA))


def encode(priors: Tensor, boxes: Tensor, means: Sequence[float], stds: Sequence[float]) -> Tensor:
    """R-CNN's (..., 4) regression targets, which take `priors` to `boxes`."""
    size = sides(priors)
    shift, growth = (_centres(boxes) - _centres(priors)) / size, (sides(boxes) / size).log()
    deltas = torch.cat([shift, growth], -1)
    mean, std = upload([means, stds], deltas.device, deltas.dtype)
    return (deltas - mean) / std


def decode(priors: Tensor, deltas: Tensor, means: Sequence[float], stds: Sequence[float]) -> Tensor:
    """The inverse of `encode`."""
    mean, std = upload([means, stds], deltas.device, deltas.dtype)
    shift, growth = (deltas * std + mean).split(2, -1)
    size, limit = sides(priors), log(LARGEST_RATIO)
    centres = _centres(priors) + size * shift
    half = size * growth.clamp(-limit, limit).exp() * 0.5
    return torch.cat([centres - half, centres + half], -1)


def clip(boxes: Tensor, sizes: Tensor) -> Tensor:
    """Clip (..., 4) boxes to images of (..., 2) widths and heights."""
    return torch.minimum(boxes.unflatten(-1, (2, 2)).clamp(min=0), sizes[..., None, :]).flatten(-2)


def example_boxes(example: Example, *shape: int) -> Tensor:
    """(*shape, 4) float32 boxes within 160×160 pixels, for an op's check."""
    corners = example.integers(128, *shape, 2) / 2
    return torch.cat([corners, corners + 1 + example.integers(190, *shape, 2) / 2], dim=-1)


def _centres(boxes: Tensor) -> Tensor:
    return (boxes[..., :2] + boxes[..., 2:]) * 0.5
