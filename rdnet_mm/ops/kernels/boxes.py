"""Match boxes to objects, and suppress boxes, from IoUs that are never stored.

Both compare IoUs exactly, so each step rounds as torch's does: the division is IEEE's, and no
product is fused into a sum.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rdnet_mm.ops.kernels.common import cdiv, kernel_op, launch, require_contiguous, tile

OBJECTS = 8
BOXES = 512
EXACT = {'enable_fp_fusion': False}


@triton.jit
def _load_boxes(boxes_ptr, index, wanted):
    own = boxes_ptr + index * 4
    left, top = tl.load(own, wanted, other=0.0), tl.load(own + 1, wanted, other=0.0)
    return left, top, tl.load(own + 2, wanted, other=0.0), tl.load(own + 3, wanted, other=0.0)


@triton.jit
def _iou(rows_ptr, rows, in_rows, left, top, right, bottom):
    """The IoUs of the boxes at `rows` with a row of other boxes."""
    x1, y1, x2, y2 = _load_boxes(rows_ptr, rows[:, None], in_rows[:, None])
    width = tl.maximum(tl.minimum(x2, right[None, :]) - tl.maximum(x1, left[None, :]), 0.0)
    height = tl.maximum(tl.minimum(y2, bottom[None, :]) - tl.maximum(y1, top[None, :]), 0.0)
    shared = width * height
    union = (x2 - x1) * (y2 - y1) + ((right - left) * (bottom - top))[None, :] - shared
    return tl.math.div_rn(shared, tl.maximum(union, 1e-6))


@triton.jit(do_not_specialize=['count', 'stride'])
def _match(
    boxes_ptr, usable_ptr, truth_ptr, bounds_ptr, tops_ptr, parts_ptr, matches_ptr, count, stride,
    positive, lowest, negative, low_quality, OBJECTS: tl.constexpr, BOXES: tl.constexpr,
):  # fmt: skip
    image = tl.program_id(1).to(tl.int64)
    index = tl.program_id(0) * BOXES + tl.arange(0, BOXES)
    usable = tl.load(usable_ptr + image * count + index, index < count, other=0) != 0
    left, top, right, bottom = _load_boxes(boxes_ptr + image * stride, index, index < count)
    first, end = tl.load(bounds_ptr + image), tl.load(bounds_ptr + image + 1)
    best = tl.full((BOXES,), -1.0, tl.float32)
    nearest, claimant = tl.zeros((BOXES,), tl.int32), tl.zeros((BOXES,), tl.int32)
    for start in range(first, end, OBJECTS):
        objects = start + tl.arange(0, OBJECTS)
        real, numbers = objects < end, (objects - first + 1)[:, None]
        iou = _iou(truth_ptr, objects, real, left, top, right, bottom)
        iou = tl.where(real[:, None] & usable[None, :], iou, -1.0)
        if parts_ptr is not None:
            own = parts_ptr + objects * tl.num_programs(0) + tl.program_id(0)
            tl.store(own, tl.max(iou, 1), real)
        else:
            value = tl.max(iou, 0)
            earliest = tl.min(tl.where(iou == value[None, :], numbers, end), 0)
            nearest = tl.where(value > best, earliest, nearest)
            best = tl.maximum(best, value)
            if tops_ptr is not None:
                tops = tl.load(tops_ptr + objects, real, other=-1.0)[:, None]
                claims = tl.where((iou == tops) & (tops >= low_quality), numbers, 0)
                claimant = tl.maximum(claimant, tl.max(claims, 0))
    if matches_ptr is not None:
        matches = tl.where(((best >= lowest) & (best < negative)) | (first == end), 0, -1)
        matches = tl.where(claimant > 0, claimant, tl.where(best >= positive, nearest, matches))
        tl.store(matches_ptr + image * count + index, tl.where(usable, matches, -1), index < count)


def _launch_match(boxes: Tensor, *args: Tensor | None, rules: tuple[float, ...]) -> None:
    require_contiguous(boxes[0])
    (images, count, _), side = boxes.shape, _boxes_per_program(boxes)
    grid, sizes = (cdiv(count, side), images), (count, boxes.stride(0))
    launch(_match, grid, boxes, *args, *sizes, *rules, OBJECTS=OBJECTS, BOXES=side, **EXACT)


def _boxes_per_program(boxes: Tensor) -> int:
    return tile(BOXES, boxes.shape[1], growths=2)


@kernel_op('(Tensor boxes, Tensor usable, Tensor truth, Tensor bounds) -> Tensor', strided=1)
def top_overlaps(boxes: Tensor, usable: Tensor, truth: Tensor, bounds: Tensor) -> Tensor:
    """(G, parts), whose rows' maxima are each object's largest IoU with a usable box.

    Args:
        boxes, usable: (N, K, 4) and (N, K). The images may share their boxes, by a stride of 0.
        truth, bounds: (G, 4) objects, and the N + 1 indices that cut them into images.
    """
    parts = truth.new_empty(len(truth), cdiv(boxes.shape[1], _boxes_per_program(boxes)))
    _launch_match(boxes, usable, truth, bounds, None, parts, None, rules=(0.0,) * 4)
    return parts


@kernel_op(
    '(Tensor boxes, Tensor usable, Tensor truth, Tensor bounds, Tensor? tops, float positive, '
    'float lowest, float negative, float low_quality) -> Tensor',
    strided=1,
)
def box_matches(
    boxes: Tensor, usable: Tensor, truth: Tensor, bounds: Tensor, tops: Tensor | None, *rules: float
) -> Tensor:
    """The (N, K) matches. With (G,) `tops`, an object claims the boxes that reach its top IoU."""
    matches = torch.empty_like(usable, dtype=torch.long)
    _launch_match(boxes, usable, truth, bounds, tops, None, matches, rules=rules)
    return matches


@triton.jit(do_not_specialize=['count'])
def _suppress(boxes_ptr, usable_ptr, bounds_ptr, kept_ptr, count, threshold, BOXES: tl.constexpr):
    row = tl.program_id(1).to(tl.int64) * count
    boxes_ptr, usable_ptr, kept_ptr = boxes_ptr + row * 4, usable_ptr + row, kept_ptr + row
    first, end = tl.load(bounds_ptr + tl.program_id(0)), tl.load(bounds_ptr + tl.program_id(0) + 1)
    for start in range(first, end, BOXES):
        index = start + tl.arange(0, BOXES)
        left, top, right, bottom = _load_boxes(boxes_ptr, index, index < end)
        free = tl.load(usable_ptr + index, index < end, other=0).to(tl.int32)
        for before in range(first, start, BOXES):
            earlier = before + tl.arange(0, BOXES)
            survives = tl.load(kept_ptr + earlier) != 0
            hit = _iou(boxes_ptr, earlier, earlier < end, left, top, right, bottom) > threshold
            free &= 1 - tl.max((hit & survives[:, None]).to(tl.int32), 0)
        # Within the block, each round settles at least one more box, and most need only a few.
        hits = _iou(boxes_ptr, index, index < end, left, top, right, bottom) > threshold
        hits = (hits & (index[:, None] < index[None, :])).to(tl.int32)
        kept, changes = free, 1
        while changes > 0:
            again = free & (1 - tl.max(hits & kept[:, None], 0))
            kept, changes = again, tl.sum(again ^ kept)
        tl.store(kept_ptr + index, kept != 0, index < end)
        tl.debug_barrier()  # other threads read these next


@kernel_op('(Tensor boxes, Tensor usable, Tensor bounds, float threshold) -> Tensor')
def nms_survivors(boxes: Tensor, usable: Tensor, bounds: Tensor, threshold: float) -> Tensor:
    """The (N, K) survivors of (N, K, 4) boxes, whose rows `bounds` cuts into sorted groups."""
    kept, (images, count) = torch.empty_like(usable), usable.shape
    args, side = (boxes, usable, bounds, kept, count, threshold), min(tile(64, count), 256)
    launch(_suppress, (len(bounds) - 1, images), *args, BOXES=side, num_warps=8, **EXACT)
    return kept
