"""3×3 conv → ReLU → 1×1 conv over a feature pyramid, for a loss that reads few of its positions."""

from collections.abc import Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from rdnet_mm.ops.transfer import upload
from rdnet_mm.ops.winograd import conv3x3

#: A conv's weight and bias.
Pair = tuple[Tensor, Tensor]


def dense_head(x: Tensor, hidden: Pair, output: Pair) -> Tensor:
    """(N, C, H, W) to (N, C_out, H, W)."""
    return F.conv2d(conv3x3(x, *hidden).relu_(), *output)


def flatten_levels(levels: Sequence[Tensor]) -> Tensor:
    """(N, C, H, W) maps as one (N, P, C) tensor, whose positions run level by level, row by row."""
    return torch.cat([x.permute(0, 2, 3, 1).flatten(1, 2) for x in levels], dim=1)


def sparse_head(levels: Sequence[Tensor], positions: Tensor, hidden: Pair, output: Pair) -> Tensor:
    """The (N, S, C_out) values of `dense_head` at (N, S) positions of the flattened levels.

    Forward and backward, it convolves at those positions alone.
    """
    patches = _patches(levels, positions).flatten(2)
    active = F.linear(patches, hidden[0].permute(0, 2, 3, 1).flatten(1), hidden[1]).relu()
    return F.linear(active, output[0].flatten(1), output[1])


def _patches(levels: Sequence[Tensor], positions: Tensor) -> Tensor:
    """The (N, S, 9, C) neighbours of each position, with zeros beyond the edge of its map."""
    heights, widths = zip(*(x.shape[2:] for x in levels), strict=True)
    *starts, total = accumulate((x.shape[2] * x.shape[3] for x in levels), initial=0)
    table = upload([starts, heights, widths], positions.device)
    offsets = [-1, -1, -1, 0, 0, 0, 1, 1, 1], [-1, 0, 1, -1, 0, 1, -1, 0, 1]
    down, right = upload(offsets, table.device)
    start, height, width = table[:, torch.bucketize(positions, table[0, 1:], right=True), None]
    place = positions[..., None] - start
    rows, columns = place // width + down, place % width + right
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    images = torch.arange(0, len(positions) * total, total, device=table.device)[:, None, None]
    index = (images + start + rows * width + columns) * inside
    values = flatten_levels(levels).flatten(0, 1).index_select(0, index.flatten())
    return values.unflatten(0, index.shape) * inside[..., None]
