"""Paste small masks into their boxes in an image, by matrix products."""

import torch
from torch import Tensor

from rdnet_mm.ops.dispatch import no_autocast

#: The most pixels that are held as floats at once.
CHUNK_PIXELS = 2**26


def paste_masks(masks: Tensor, boxes: Tensor, size: tuple[int, int], threshold: float) -> Tensor:
    """Where (N, h, w) probabilities, stretched over their (N, 4) boxes, reach `threshold`.

    Bilinear interpolation weighs rows and columns separately, so the (N, *size) result needs no
    sampling grid, which would be eight times as large.
    """
    out = masks.new_empty(len(masks), *size, dtype=torch.bool)
    step = max(CHUNK_PIXELS // max(size[0] * size[1], 1), 1)
    with no_autocast(masks):
        rows = _weights(boxes[:, 1::2], size[0], masks.shape[1]) @ masks
        columns = _weights(boxes[:, 0::2], size[1], masks.shape[2]).mT
        for left, right, part in zip(*(x.split(step) for x in (rows, columns, out)), strict=True):
            torch.ge(left @ right, threshold, out=part)
    return out


def _weights(spans: Tensor, pixels: int, cells: int) -> Tensor:
    """(N, pixels, cells): each cell's share in each pixel, for the (N, 2) ends of the boxes."""
    start, end = spans[:, None].unbind(-1)
    centres = torch.arange(pixels, dtype=spans.dtype, device=spans.device) + 0.5
    # Like mmdet, take the mask's middle for a box with no width.
    along = ((centres - start) / (end - start)).nan_to_num(0.5, 0.5, 0.5)
    steps = torch.arange(cells, dtype=spans.dtype, device=spans.device)
    return (1 - ((along * cells - 0.5)[..., None] - steps).abs()).clamp(min=0)
