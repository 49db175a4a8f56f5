"""RoIAlign over up to four channels-last maps, as products of small matrices.

A bin is a weighted sum of pixels, and each weight is a row's weight times a column's. So a square
of bins is the sum, over the squares of pixels under it, of a (bins, pixels) matrix times those
pixels' channels, and each pixel is read once. The gradient has a program for each square of pixels,
which goes through the boxes over it: there are no atomics, and no float32 copy of the maps.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from rdnet_mm.ops.kernels.common import TILE_GROWTH, cdiv, kernel_op, launch, padded, round_to

#: The sides of a square of bins and of a square of pixels.
BINS, PIXELS = (8, 8) if TILE_GROWTH == 1 else (16, 32)
CHANNELS = 128
#: With more, the backward kernel runs out of registers on Ampere.
BACKWARD_CHANNELS = 64
#: For the count of FLOPs: an FPN gives a box about 14 to 28 pixels a side, in up to 16 squares.
TYPICAL_SQUARES = 16


@triton.jit
def _axis(box_ptr, wanted, scale, samples, BINS_IN_ALL: tl.constexpr):
    """Along one axis of a box: where it starts, a bin's length, and a bin's number of samples."""
    start = tl.load(box_ptr, wanted, other=0.0) * scale - 0.5
    length = tl.load(box_ptr + 2, wanted, other=0.0) * scale - 0.5 - start
    step = tl.math.div_rn(length, tl.zeros_like(length) + BINS_IN_ALL)
    return start, step, tl.where(samples > 0, samples, tl.ceil(step).to(tl.int32))


@triton.jit
def _reach(start, step, first, side, BINS: tl.constexpr, BINS_IN_ALL: tl.constexpr):
    """The range of pixels that the bins from `first` on can read."""
    one, other = start + first * step, start + tl.minimum(first + BINS, BINS_IN_ALL) * step
    low = tl.minimum(tl.maximum(tl.minimum(one, other), 0.0), side - 1.0)
    high = tl.minimum(tl.maximum(tl.maximum(one, other), 0.0) + 2, side + 0.0)
    return low.to(tl.int32), high.to(tl.int32)


@triton.jit
def _axis_weights(start, step, samples, bins, pixels, side):
    """(bins, pixels): the mean of the linear interpolation's weights over each bin's samples."""
    total = tl.zeros((bins.shape[0], pixels.shape[0]), tl.float32)
    for first in range(0, samples, 4):
        sample = first + tl.arange(0, 4)[None, None, :]
        at = start + bins[:, None, None] * step + (sample + 0.5) * step / samples
        counts = (sample < samples) & (at >= -1) & (at <= side)
        distance = tl.abs(tl.minimum(tl.maximum(at, 0.0), side - 1.0) - pixels[None, :, None])
        total += tl.sum(tl.where(counts, tl.maximum(1 - distance, 0.0), 0.0), 2)
    return total / tl.maximum(samples, 1)


@triton.jit
def _outer(by_row, by_column):
    """The (bins, pixels) weights of a square of pixels, which run row by row."""
    product = by_row[:, :, None] * by_column[:, None, :]
    return tl.reshape(product, (by_row.shape[0], by_row.shape[1] * by_column.shape[1]))


@triton.jit
def _square(top, left, SIDE: tl.constexpr):
    place = tl.arange(0, SIDE * SIDE)
    return top + place // SIDE, left + place % SIDE


@triton.jit
def _first_bin(item, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BINS: tl.constexpr):
    """The box that a square of bins belongs to, and the square's first row and column."""
    down, across = (ROWS + BINS - 1) // BINS, (COLUMNS + BINS - 1) // BINS
    return item // (down * across), item // across % down * BINS, item % across * BINS


@triton.jit
def _add_product(total, weights, values):
    """Half-precision values fit TensorFloat-32, which rounds the weights no more than them."""
    if values.dtype == tl.float32:
        total = tl.dot(weights, values, total, input_precision='ieee')
    else:
        total = tl.dot(weights, values.to(tl.float32), total, input_precision='tf32')
    return total


@triton.jit
def _level(shapes_ptr, level):
    own = shapes_ptr + level * 3
    return tl.load(own).to(tl.int32), tl.load(own + 1).to(tl.int32), tl.load(own + 2)


@triton.jit(do_not_specialize=['samples'])
def _forward(
    map0_ptr, map1_ptr, map2_ptr, map3_ptr, rois_ptr, levels_ptr, shapes_ptr, out_ptr, samples,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    BINS: tl.constexpr, PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    roi, bin_top, bin_left = _first_bin(tl.program_id(0), ROWS, COLUMNS, BINS)
    bin_rows, bin_columns = _square(bin_top, bin_left, BINS)
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    level = tl.load(levels_ptr + roi)
    map_ptr = map0_ptr
    if level == 1:
        map_ptr = map1_ptr
    elif level == 2:
        map_ptr = map2_ptr
    elif level == 3:
        map_ptr = map3_ptr
    known = (level >= 0) & (level < 4)  # a box that is not finite has no level
    height, width, scale = _level(shapes_ptr, tl.where(known, level, 0))
    map_ptr += tl.load(rois_ptr + roi * 5).to(tl.int64) * height * width * WIDTH
    x, x_step, x_samples = _axis(rois_ptr + roi * 5 + 1, known, scale, samples, COLUMNS)
    y, y_step, y_samples = _axis(rois_ptr + roi * 5 + 2, known, scale, samples, ROWS)
    x_low, x_high = _reach(x, x_step, bin_left, width, BINS, COLUMNS)
    y_low, y_high = _reach(y, y_step, bin_top, height, BINS, ROWS)
    total, steps = tl.zeros((BINS * BINS, CHANNELS), tl.float32), tl.arange(0, PIXELS)
    for top in range(y_low, y_high, PIXELS):
        by_row = _axis_weights(y, y_step, y_samples, bin_rows, top + steps, height)
        for left in range(x_low, x_high, PIXELS):
            by_column = _axis_weights(x, x_step, x_samples, bin_columns, left + steps, width)
            rows, columns = _square(top, left, PIXELS)
            inside = ((rows < y_high) & (columns < x_high))[:, None] & (channels < WIDTH)
            own = map_ptr + (rows * width + columns)[:, None] * WIDTH + channels
            total = _add_product(total, _outer(by_row, by_column), tl.load(own, inside, other=0.0))
    inside = ((bin_rows < ROWS) & (bin_columns < COLUMNS))[:, None] & (channels < WIDTH)
    own = out_ptr + (roi.to(tl.int64) * WIDTH + channels) * (ROWS * COLUMNS)
    own += (bin_rows * COLUMNS + bin_columns)[:, None]
    tl.store(own, round_to(total, out_ptr.dtype.element_ty), inside)


@triton.jit(do_not_specialize=['items', 'images', 'depth', 'samples'])
def _backward(
    grad_ptr, rois_ptr, levels_ptr, shapes_ptr, out_ptr, items, images, depth, samples,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    BINS: tl.constexpr, PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    # The coarse levels' squares lie under the most boxes, so they start first.
    square = tl.num_programs(0) - 1 - tl.program_id(0)
    every = tl.arange(0, 4)
    heights = tl.load(shapes_ptr + every * 3, every < depth, other=0.0).to(tl.int32)
    widths = tl.load(shapes_ptr + every * 3 + 1, every < depth, other=0.0).to(tl.int32)
    squares = images * tl.cdiv(heights, PIXELS) * tl.cdiv(widths, PIXELS)
    finer = tl.cumsum(squares, 0) <= square
    level = tl.sum(finer.to(tl.int32))
    square -= tl.sum(tl.where(finer, squares, 0))
    height, width, scale = _level(shapes_ptr, level)
    down, across = tl.cdiv(height, PIXELS), tl.cdiv(width, PIXELS)
    image, top, left = square // (down * across), square // across % down, square % across
    top, left, steps = top * PIXELS, left * PIXELS, tl.arange(0, PIXELS)
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]

    total = tl.zeros((PIXELS * PIXELS, CHANNELS), tl.float32)
    for first in range(0, items, 256):
        each = first + tl.arange(0, 256)
        rois, bin_tops, bin_lefts = _first_bin(each, ROWS, COLUMNS, BINS)
        over = tl.load(levels_ptr + rois, each < items, other=-1) == level
        over &= tl.load(rois_ptr + rois * 5, over, other=-1.0) == image
        xs, x_steps, _ = _axis(rois_ptr + rois * 5 + 1, over, scale, samples, COLUMNS)
        ys, y_steps, _ = _axis(rois_ptr + rois * 5 + 2, over, scale, samples, ROWS)
        x_lows, x_highs = _reach(xs, x_steps, bin_lefts, width, BINS, COLUMNS)
        y_lows, y_highs = _reach(ys, y_steps, bin_tops, height, BINS, ROWS)
        over &= (x_lows < left + PIXELS) & (x_highs > left)
        over &= (y_lows < top + PIXELS) & (y_highs > top)
        item = tl.min(tl.where(over, each, items))
        while item < items:
            roi, bin_top, bin_left = _first_bin(item, ROWS, COLUMNS, BINS)
            bin_rows, bin_columns = _square(bin_top, bin_left, BINS)
            x, x_step, x_samples = _axis(rois_ptr + roi * 5 + 1, roi >= 0, scale, samples, COLUMNS)
            y, y_step, y_samples = _axis(rois_ptr + roi * 5 + 2, roi >= 0, scale, samples, ROWS)
            by_row = _axis_weights(y, y_step, y_samples, bin_rows, top + steps, height)
            by_column = _axis_weights(x, x_step, x_samples, bin_columns, left + steps, width)
            real = ((bin_rows < ROWS) & (bin_columns < COLUMNS))[:, None] & (channels < WIDTH)
            own = grad_ptr + (roi.to(tl.int64) * WIDTH + channels) * (ROWS * COLUMNS)
            grad = tl.load(own + (bin_rows * COLUMNS + bin_columns)[:, None], real, other=0.0)
            total = _add_product(total, tl.trans(_outer(by_row, by_column)), grad)
            item = tl.min(tl.where(over & (each > item), each, items))

    rows, columns = _square(top, left, PIXELS)
    inside = ((rows < height) & (columns < width))[:, None] & (channels < WIDTH)
    before = tl.sum(tl.where(finer, heights * widths, 0)).to(tl.int64) * images
    pixels = before + (image * height + rows) * width + columns
    own = out_ptr + pixels[:, None] * WIDTH + channels
    tl.store(own, round_to(total, out_ptr.dtype.element_ty), inside)


def _tiling(most: int, width: int, rows: int, columns: int) -> tuple[int, int, dict[str, Any]]:
    """The squares of bins in a box, the blocks of channels, and the kernels' constants."""
    channels = min(padded(width, least=16), most)
    sizes = dict(WIDTH=width, ROWS=rows, COLUMNS=columns, BINS=BINS, PIXELS=PIXELS)
    squares = cdiv(rows, BINS) * cdiv(columns, BINS)
    return squares, cdiv(width, channels), dict(sizes, CHANNELS=channels, num_warps=8, num_stages=1)


def _flops(rois: int, width: int) -> int:
    return 2 * rois * TYPICAL_SQUARES * 8**4 * width


@kernel_op(
    '(Tensor[] maps, Tensor rois, Tensor levels, Tensor shapes, int[] size, int samples) -> Tensor',
    flops=lambda maps, rois, *_: _flops(rois[0], maps[0][3]),
)
def roi_features(
    maps: Sequence[Tensor],
    rois: Tensor,
    levels: Tensor,
    shapes: Tensor,
    size: Sequence[int],
    samples: int,
) -> Tensor:
    """(N, H, W, C) maps to (R, C, *size). `shapes` has each map's height, width and scale."""
    out = maps[0].new_empty(len(rois), maps[0].shape[3], *size)
    squares, blocks, constants = _tiling(CHANNELS, *out.shape[1:])
    four = [*maps, *[maps[0]] * (4 - len(maps))]
    args = *four, rois, levels, shapes, out, samples
    launch(_forward, (len(rois) * squares, blocks), *args, **constants)
    return out


@kernel_op(
    '(Tensor grad, Tensor rois, Tensor levels, Tensor shapes, int images, int[] heights, '
    'int[] widths, int samples) -> Tensor',
    flops=lambda grad, *_: _flops(*grad[:2]),
)
def roi_features_gradient(
    grad: Tensor,
    rois: Tensor,
    levels: Tensor,
    shapes: Tensor,
    images: int,
    heights: Sequence[int],
    widths: Sequence[int],
    samples: int,
) -> Tensor:
    """The gradients of all the maps, one after another, as (pixels, C)."""
    sizes = list(zip(heights, widths, strict=True))
    out = grad.new_empty(images * sum(height * width for height, width in sizes), grad.shape[1])
    squares, blocks, constants = _tiling(BACKWARD_CHANNELS, *grad.shape[1:])
    programs = images * sum(cdiv(height, PIXELS) * cdiv(width, PIXELS) for height, width in sizes)
    args = grad, rois, levels, shapes, out, len(rois) * squares, images, len(sizes), samples
    launch(_backward, (programs, blocks), *args, **constants)
    return out
