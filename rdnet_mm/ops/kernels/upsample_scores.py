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
def _cross_entropy_backward(
    logits_ptr, labels_ptr, weights_ptr, log_sums_ptr, grad_ptr, out_ptr,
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
            summed += tl.where(ids == labels, odds - 1, odds) * weights
        total = tl.dot(_weight(x[None, :], columns), summed, total, input_precision='ieee')
    out = round_to(total * tl.load(grad_ptr), out_ptr.dtype.element_ty)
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
    """Launch over the pixels of `tensors`, which all have the output's size."""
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


@kernel_op(
    '(Tensor logits, Tensor labels, Tensor weights, Tensor log_sums, Tensor grad, bool align) '
    '-> Tensor'
)
def upsample_cross_entropy_backward(
    logits: Tensor, labels: Tensor, weights: Tensor, log_sums: Tensor, grad: Tensor, align: bool
) -> Tensor:
    """The gradient of `logits`, given the gradient `grad` of the summed loss."""
    (images, h, w, classes), (_, height, width) = logits.shape, labels.shape
    out, columns, ids = torch.empty_like(logits), tile(16, w), tile(32, classes)
    launch(
        _cross_entropy_backward,
        (images * h, cdiv(w, columns), cdiv(classes, ids)),
        *(logits, labels, weights, log_sums, grad, out, *_geometry(logits, height, width, align)),
        COLUMNS=columns,
        PIXELS=tile(32, width),
        CLASSES=ids,
    )
    return out


@kernel_op('(Tensor logits, SymInt height, SymInt width, bool align) -> Tensor')
def upsample_argmax(logits: Tensor, height: int, width: int, align: bool) -> Tensor:
    """(N, height, width): the class that scores highest."""
    out = logits.new_empty(logits.shape[0], height, width, dtype=torch.long)
    _launch_on_pixels(_argmax, logits, out, align=align)
    return out
