"""RoIAlign over a feature pyramid, where each box reads one level."""

from collections.abc import Sequence
from typing import Any

import torch
import torchvision  # noqa: F401  (registers its ops)
from torch import Tensor
from torch.autograd.function import once_differentiable

from rdnet_mm.ops.checking import Example
from rdnet_mm.ops.detection.boxes import example_boxes
from rdnet_mm.ops.dispatch import FastOp, no_autocast, upcast
from rdnet_mm.ops.transfer import upload

#: The kernels take this many maps at most.
MOST_LEVELS = 4


def pyramid_roi_align_reference(
    maps: Sequence[Tensor],
    rois: Tensor,
    levels: Tensor,
    scales: Sequence[float],
    size: Sequence[int],
    samples: int,
) -> Tensor:
    """(N, C, H, W) maps to (R, C, *size) features of the first one's dtype, with aligned pixels.

    Args:
        rois: (R, 5): the image's index, then the box in the image's pixels.
        levels: (R,) indices of the maps.
        scales: Each map's size over the image's.
        samples: How many points are averaged along each side of a bin. 0 takes one for each pixel.
    """
    out = maps[0].new_zeros(len(rois), maps[0].shape[1], *size)
    roi_align = torch.ops.torchvision.roi_align
    with no_autocast(out):
        for level, (x, scale) in enumerate(zip(maps, scales, strict=True)):
            x, rows = upcast(x), (levels == level).nonzero()[:, 0]
            found = roi_align(x, rois[rows].to(x), scale, *size, samples, True)
            out.index_copy_(0, rows, found.to(out))
    return out


def _by_kernels(maps: Sequence[Tensor], rois: Tensor, levels: Tensor, *options: Any) -> Tensor:
    """Reads channels-last maps in their own dtype, and sums their gradients in a fixed order."""
    if len(maps) > MOST_LEVELS:
        return pyramid_roi_align_reference(maps, rois, levels, *options)
    scales, size, samples = options
    shapes = [[*x.shape[2:], scale] for x, scale in zip(maps, scales, strict=True)]
    table = upload(shapes, rois.device, torch.float32)
    boxes = rois.float().contiguous(), levels.contiguous(), table
    pixels = (x.to(maps[0]).permute(0, 2, 3, 1).contiguous() for x in maps)
    return _RoIAlign.apply(*boxes, list(size), samples, *pixels)


class _RoIAlign(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        boxes, (size, ctx.samples), maps = args[:3], args[3:5], args[5:]
        ctx.save_for_backward(*boxes)
        ctx.shapes = [x.shape for x in maps]
        return torch.ops.rdnet_mm.roi_features(maps, *boxes, size, ctx.samples)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        images, heights, widths, _ = zip(*ctx.shapes, strict=True)
        flat = torch.ops.rdnet_mm.roi_features_gradient(
            grad.contiguous(), *ctx.saved_tensors, images[0], heights, widths, ctx.samples
        )
        parts = flat.split([shape[:3].numel() for shape in ctx.shapes])
        return *[None] * 5, *map(Tensor.view, parts, ctx.shapes)


def _example(example: Example, channels: int = 256, *size: int) -> tuple[Any, ...]:
    maps = [example.features(channels, stride) for stride in (1, 2, 4, 8)]
    count = 512 if example.large else 11
    # The small maps are 13 pixels wide, so some boxes reach past their edge.
    boxes = example_boxes(example, count) * (3 if example.large else 0.5) - 6
    rois = torch.cat([example.integers(2, count, 1).to(boxes), boxes], dim=1)
    return maps, rois, example.integers(4, count), [1 / 4, 1 / 8, 1 / 16, 1 / 32], size or (7, 7), 0


pyramid_roi_align = FastOp(
    'RoIAlign',
    pyramid_roi_align_reference,
    pyramid_roi_align_reference,
    _example,
    _by_kernels,
    variant=lambda maps, rois, levels, scales, size, samples: (maps[0].shape[1], *size),
)
