"""Score logits at a larger size, interpolating each value as it is needed.

Logits are (N, h, w, classes), contiguous. Along an axis, output position i reads the source at
`step * i + start`, clamped to the map, which is what `F.interpolate` does.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rdnet_mm.ops.kernels.common import cdiv, kernel_op, launch, round_to, tile

SIZES = ['h', 'w', 'height', 'width', 'classes']


@triton.jit
def _source(index, step, start, length):
    return tl.minimum(tl.maximum(step * index + start, 0.0), length - 1.0)


@triton.jit
def _weight(source, index):
    """The share that the source position `index` has in a value that is read at `source`."""
    return tl.maximum(1 - tl.abs(source - index), 0.0)


@triton.jit
def _readers(first, last, step, start, length):
    """The range of output positions that read from the source positions `first` to `last`."""
    step = tl.maximum(step, 1e-9)
    low = tl.minimum(tl.maximum((first - 1 - start) / step, 0.0), length * 1.0)
    high = tl.minimum(tl.maximum((last + 1 - start) / step + 1, 0.0), length * 1.0)
    return low.to(tl.int32), high.to(tl.int32)


@triton.jit
def _along_row(row_ptr, x, w, ids, classes):
    """One row of logits, interpolated at the (P, 1) positions `x`, for the (1, K) classes `ids`."""
    left = x.to(tl.int32)
    right = tl.minimum(left + 1, w - 1)
    a = tl.load(row_ptr + left * classes + ids, ids < classes, other=0.0).to(tl.float32)
    b = tl.load(row_ptr + right * classes + ids, ids < classes, other=0.0).to(tl.float32)
    return a + (b - a) * (x - left)


@triton.jit
def _at_pixels(
    logits_ptr, pixels, ids, h, w, height, width, classes, y_step, y_start, x_step, x_start
):
    """The logits of the (P, 1) flat output `pixels`. Classes past the last get -inf."""
    y = _source((pixels // width % height).to(tl.int32), y_step, y_start, h)
    x = _source((pixels % width).to(tl.int32), x_step, x_start, w)
    image_ptr, top = logits_ptr + pixels // width // height * h * w * classes, y.to(tl.int64)
    a = _along_row(image_ptr + top * w * classes, x, w, ids, classes)
    b = _along_row(image_ptr + tl.minimum(top + 1, h - 1) * w * classes, x, w, ids, classes)
    return tl.where(ids < classes, a + (b - a) * (y - top), -float('inf'))


@triton.jit(do_not_specialize=['count', *SIZES])
def _cross_entropy(
    logits_ptr, labels_ptr, weights_ptr, losses_ptr, hits_ptr, log_sums_ptr,
    count, h, w, height, width, classes, y_step, y_start, x_step, x_start,
    PIXELS: tl.constexpr, CLASSES: tl.constexpr,
):  # fmt: skip
    # Pixels past the end repeat the last one, so that no load needs a mask for them.
    own = tl.program_id(0).to(tl.int64) * PIXELS + tl.arange(0, PIXELS)[:, None]
    pixels = tl.minimum(own, count - 1)
    labels = tl.load(labels_ptr + pixels).to(tl.int32)
    # Each column of the tile keeps a softmax of its own, and they are merged after the loop.
    right = tl.full((PIXELS, CLASSES), -float('inf'), tl.float32)
    wrong = tl.full((PIXELS, CLASSES), -float('inf'), tl.float32)
    top = tl.full((PIXELS, CLASSES), -3e38, tl.float32)
    mass = tl.zeros((PIXELS, CLASSES), tl.float32)
    for first in range(0, classes, CLASSES):
        ids = first + tl.arange(0, CLASSES)[None, :]
        scores = _at_pixels(
            logits_ptr, pixels, ids, h, w, height, width, classes, y_step, y_start, x_step, x_start
        )
        right = tl.where(ids == labels, scores, right)
        wrong = tl.where(ids == labels, wrong, tl.maximum(wrong, scores))
        ratio = tl.exp(-tl.abs(scores - top))
        mass = tl.where(scores > top, mass * ratio + 1, mass + ratio)
        top = tl.maximum(top, scores)
    highest, label_score = tl.max(top, 1)[:, None], tl.max(right, 1)[:, None]
    log_mass = tl.log(tl.sum(mass * tl.exp(top - highest), 1))[:, None]
    losses = (log_mass + (highest - label_score)) * tl.load(weights_ptr + pixels)
    tl.store(losses_ptr + own, losses, own < count)
    tl.store(hits_ptr + own, label_score > tl.max(wrong, 1)[:, None], own < count)
    tl.store(log_sums_ptr + own, highest + log_mass, own < count)


@triton.jit(do_not_specialize=SIZES)
def _class_sums(
    logits_ptr, labels_ptr, weights_ptr, log_sums_ptr, out_ptr,
    h, w, height, width, classes, y_step, y_start, x_step, x_start,
    PIXELS: tl.constexpr, CLASSES: tl.constexpr,
):  # fmt: skip
    """A program adds up one output row, for a run of classes."""
    row = tl.program_id(0).to(tl.int64)
    ids = tl.program_id(1) * CLASSES + tl.arange(0, CLASSES)[None, :]
    overlap = tl.zeros((PIXELS, CLASSES), tl.float32)
    area = tl.zeros((PIXELS, CLASSES), tl.float32)
    for first in range(0, width, PIXELS):
        xs = first + tl.arange(0, PIXELS)[:, None]
        pixels = row * width + tl.minimum(xs, width - 1)
        scores = _at_pixels(
            logits_ptr, pixels, ids, h, w, height, width, classes, y_step, y_start, x_step, x_start
        )
        counted = (xs < width) & (tl.load(weights_ptr + pixels) > 0)
        odds = tl.where(counted, tl.exp(scores - tl.load(log_sums_ptr + pixels)), 0.0)
        is_label = counted & (ids == tl.load(labels_ptr + pixels).to(tl.int32))
        overlap += tl.where(is_label, odds, 0.0)
        area += tl.where(is_label, odds + 1, odds)
    out_ptr += row * 2 * classes + ids
    tl.store(out_ptr, tl.sum(overlap, 0)[None, :], ids < classes)
    tl.store(out_ptr + classes, tl.sum(area, 0)[None, :], ids < classes)


@triton.jit
def _slopes(slopes_ptr, ids, labels, classes):
    """The gradient of each probability, from the (2, classes) gradient of `_class_sums`."""
    of_overlap = tl.load(slopes_ptr + ids, ids < classes, other=0.0)
    of_area = tl.load(slopes_ptr + classes + ids, ids < classes, other=0.0)
    return tl.where(ids == labels, of_overlap + of_area, of_area)


@triton.jit(do_not_specialize=['count', *SIZES])
def _mean_slopes(
    logits_ptr, labels_ptr, log_sums_ptr, slopes_ptr, out_ptr,
    count, h, w, height, width, classes, y_step, y_start, x_step, x_start,
    PIXELS: tl.constexpr, CLASSES: tl.constexpr,
):  # fmt: skip
    own = tl.program_id(0).to(tl.int64) * PIXELS + tl.arange(0, PIXELS)[:, None]
    pixels = tl.minimum(own, count - 1)
    labels, log_sums = tl.load(labels_ptr + pixels).to(tl.int32), tl.load(log_sums_ptr + pixels)
    total = tl.zeros((PIXELS, CLASSES), tl.float32)
    for first in range(0, classes, CLASSES):
        ids = first + tl.arange(0, CLASSES)[None, :]
        scores = _at_pixels(
            logits_ptr, pixels, ids, h, w, height, width, classes, y_step, y_start, x_step, x_start
        )
        total += tl.exp(scores - log_sums) * _slopes(slopes_ptr, ids, labels, classes)
    tl.store(out_ptr + own, tl.sum(total, 1)[:, None], own < count)


@triton.jit(do_not_specialize=SIZES)
def _cross_entropy_backward(
    logits_ptr, labels_ptr, weights_ptr, log_sums_ptr, grad_ptr, slopes_ptr, means_ptr, out_ptr,
    h, w, height, width, classes, y_step, y_start, x_step, x_start,
    COLUMNS: tl.constexpr, PIXELS: tl.constexpr, CLASSES: tl.constexpr,
):  # fmt: skip
    """A program owns a run of one source row, and visits every pixel that reads from it.

    Each pixel is so visited from two rows. That costs more than atomic sums, and is deterministic.
    """
    image, row = (tl.program_id(0) // h).to(tl.int64), tl.program_id(0) % h
    first = tl.program_id(1) * COLUMNS
    columns = first + tl.arange(0, COLUMNS)[:, None]
    ids = tl.program_id(2) * CLASSES + tl.arange(0, CLASSES)[None, :]
    top, bottom = _readers(row, row, y_step, y_start, height)
    left, right = _readers(first, first + COLUMNS - 1, x_step, x_start, width)
    line = w * classes
    row_start = (image * h + row) * line
    total = tl.zeros((COLUMNS, CLASSES), tl.float32)
    for x_first in range(left, right, PIXELS):
        xs = x_first + tl.arange(0, PIXELS)
        x, inside = _source(xs, x_step, x_start, w), xs[:, None] < right
        here_ptr = logits_ptr + row_start
        here = _along_row(here_ptr, x[:, None], w, ids, classes)
        above = _along_row(here_ptr - tl.minimum(row, 1) * line, x[:, None], w, ids, classes)
        below = _along_row(
            here_ptr + tl.minimum(h - 1 - row, 1) * line, x[:, None], w, ids, classes
        )
        summed = tl.zeros((PIXELS, CLASSES), tl.float32)
        for y_index in range(top, bottom):
            y = _source(y_index, y_step, y_start, h)
            scores = here + (tl.where(y < row, above, below) - here) * tl.abs(y - row)
            pixels = (image * height + y_index) * width + xs[:, None]
            log_sums = tl.load(log_sums_ptr + pixels, inside, other=0.0)
            labels = tl.load(labels_ptr + pixels, inside, other=0).to(tl.int32)
            weights = tl.load(weights_ptr + pixels, inside, other=0.0) * _weight(y, row)
            # The cap keeps the pixels finite that have no weight, and whose scores mean nothing.
            odds = tl.exp(tl.minimum(scores - log_sums, 0.0))
            d_scores = tl.where(ids == labels, odds - 1, odds) * weights
            if slopes_ptr is not None:
                means = tl.load(means_ptr + pixels, inside, other=0.0)
                slopes = _slopes(slopes_ptr, ids, labels, classes)
                share = tl.where(weights > 0, _weight(y, row), 0.0)
                d_scores = d_scores * tl.load(grad_ptr) + odds * (slopes - means) * share
            summed += d_scores
        total = tl.dot(_weight(x[None, :], columns), summed, total, input_precision='ieee')
    if slopes_ptr is None:
        total *= tl.load(grad_ptr)
    out = round_to(total, out_ptr.dtype.element_ty)
    tl.store(out_ptr + row_start + columns * classes + ids, out, (columns < w) & (ids < classes))


@triton.jit(do_not_specialize=['count', *SIZES])
def _argmax(
    logits_ptr, out_ptr, count, h, w, height, width, classes, y_step, y_start, x_step, x_start,
    PIXELS: tl.constexpr, CLASSES: tl.constexpr,
):  # fmt: skip
    own = tl.program_id(0).to(tl.int64) * PIXELS + tl.arange(0, PIXELS)[:, None]
    pixels = tl.minimum(own, count - 1)
    top = tl.full((PIXELS, CLASSES), -float('inf'), tl.float32)
    best = tl.zeros((PIXELS, CLASSES), tl.int32)
    for first in range(0, classes, CLASSES):
        ids = first + tl.arange(0, CLASSES)[None, :]
        scores = _at_pixels(
            logits_ptr, pixels, ids, h, w, height, width, classes, y_step, y_start, x_step, x_start
        )
        best = tl.where(scores > top, ids, best)
        top = tl.where(scores > top, scores, top)
    # Of equal scores the lowest class wins, as in `torch.argmax`.
    winners = tl.where(top == tl.max(top, 1)[:, None], best, classes)
    tl.store(out_ptr + own, tl.min(winners, 1)[:, None], own < count)


def _geometry(logits: Tensor, height: int, width: int, align_corners: bool) -> list[float]:
    """The kernels' arguments from `h` to `x_start`."""
    _, h, w, classes = logits.shape
    result: list[Any] = [h, w, height, width, classes]
    for source, target in (h, height), (w, width):
        if align_corners:
            result += [(source - 1) / torch.sym_max(target - 1, 1), 0.0]
        else:
            result += [source / target, (source / target - 1) / 2]
    return result


def _launch_on_pixels(kernel: Any, logits: Tensor, *tensors: Tensor, align: bool) -> None:
    """Launch over the pixels of the first of `tensors`, which has the output's size."""
    count, (height, width) = tensors[0].numel(), tensors[0].shape[1:]
    pixels = tile(64, count, growths=2)
    launch(
        kernel,
        (cdiv(count, pixels),),
        *(logits, *tensors, count, *_geometry(logits, height, width, align)),
        PIXELS=pixels,
        CLASSES=16,
    )


@kernel_op('(Tensor logits, Tensor labels, Tensor weights, bool align) -> (Tensor, Tensor, Tensor)')
def upsample_cross_entropy(
    logits: Tensor, labels: Tensor, weights: Tensor, align: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Each pixel's weighted loss, whether its label scores highest, and its log-sum-exp."""
    losses, log_sums = torch.empty_like(weights), torch.empty_like(weights)
    hits = torch.empty_like(labels, dtype=torch.bool)
    _launch_on_pixels(_cross_entropy, logits, labels, weights, losses, hits, log_sums, align=align)
    return losses, hits, log_sums


@kernel_op('(Tensor logits, Tensor labels, Tensor weights, Tensor log_sums, bool align) -> Tensor')
def upsample_class_sums(
    logits: Tensor, labels: Tensor, weights: Tensor, log_sums: Tensor, align: bool
) -> Tensor:
    """(N * height, 2, classes): each row's overlaps and areas, for the Dice loss."""
    classes, (images, height, width) = logits.shape[3], labels.shape
    out, ids = log_sums.new_empty(images * height, 2, classes), tile(16, classes)
    launch(
        _class_sums,
        (images * height, cdiv(classes, ids)),
        *(logits, labels, weights, log_sums, out, *_geometry(logits, height, width, align)),
        PIXELS=tile(64, width),
        CLASSES=ids,
    )
    return out


@kernel_op('(Tensor logits, Tensor labels, Tensor log_sums, Tensor slopes, bool align) -> Tensor')
def upsample_mean_slopes(
    logits: Tensor, labels: Tensor, log_sums: Tensor, slopes: Tensor, align: bool
) -> Tensor:
    """Each pixel's sum of probability times gradient, which the softmax's backward subtracts.

    Args:
        slopes: (2, classes), the gradient of the overlaps and the areas.
    """
    out = torch.empty_like(log_sums)
    _launch_on_pixels(_mean_slopes, logits, labels, log_sums, slopes, out, align=align)
    return out


@kernel_op(
    '(Tensor logits, Tensor labels, Tensor weights, Tensor log_sums, Tensor grad, Tensor? slopes, '
    'Tensor? means, bool align) -> Tensor'
)
def upsample_cross_entropy_backward(
    logits: Tensor,
    labels: Tensor,
    weights: Tensor,
    log_sums: Tensor,
    grad: Tensor,
    slopes: Tensor | None,
    means: Tensor | None,
    align: bool,
) -> Tensor:
    """The gradient of `logits`, given the gradient `grad` of the summed loss.

    With `slopes`, and the `means` that `upsample_mean_slopes` gives, it adds the Dice loss's.
    """
    (images, h, w, classes), (_, height, width) = logits.shape, labels.shape
    out, columns, ids = torch.empty_like(logits), tile(16, w), tile(32, classes)
    launch(
        _cross_entropy_backward,
        (images * h, cdiv(w, columns), cdiv(classes, ids)),
        *(logits, labels, weights, log_sums, grad, slopes, means, out),
        *_geometry(logits, height, width, align),
        COLUMNS=columns,
        PIXELS=tile(32 if slopes is None else 16, width),  # the Dice terms take more registers
        CLASSES=ids,
    )
    return out


@kernel_op('(Tensor logits, SymInt height, SymInt width, bool align) -> Tensor')
def upsample_argmax(logits: Tensor, height: int, width: int, align: bool) -> Tensor:
    """(N, height, width): the class that scores highest."""
    out = logits.new_empty(logits.shape[0], height, width, dtype=torch.long)
    _launch_on_pixels(_argmax, logits, out, align=align)
    return out
