"""Match boxes to the ground truth by IoU and sample the matches, for a whole batch with no sync.

A match is mmdet's `gt_inds`: `NEITHER`, `BACKGROUND`, or 1 + the object's index in its image.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rdnet_mm.ops.checking import Example
from rdnet_mm.ops.detection.boxes import SMALLEST_AREA, areas, example_boxes, intersections, iou
from rdnet_mm.ops.dispatch import FastOp
from rdnet_mm.ops.transfer import upload

NEITHER, BACKGROUND = -1, 0
#: The most pairs of boxes compared at once, which bounds the memory however many objects there are.
CHUNK_PAIRS = 2**22


class Rules(NamedTuple):
    """The thresholds of mmdet's `MaxIoUAssigner`."""

    #: From this IoU on, a box matches the object that it overlaps most.
    positive: float
    #: The half-open range of IoU in which a box is `BACKGROUND`.
    negative: Sequence[float]
    #: From this IoU on, an object also claims each box that overlaps it most.
    low_quality: float | None


def match_boxes_reference(
    boxes: Tensor, usable: Tensor, truth: Tensor, counts: Sequence[int], rules: Rules
) -> Tensor:
    """The (N, K) matches of (N, K, 4) boxes.

    Args:
        usable: (N, K). Where it is False, the box matches `NEITHER` and is not considered.
        truth: The (G, 4) objects of all the images, concatenated. Image i has `counts[i]` of them.
    """
    images = zip(boxes, usable, truth.split(list(counts)), strict=True)
    return torch.stack([_match_image(*image, rules) for image in images])


def _match_image(boxes: Tensor, usable: Tensor, truth: Tensor, rules: Rules) -> Tensor:
    positive, negative, low_quality = rules
    if not len(truth) or not len(boxes):
        return torch.where(usable, BACKGROUND, NEITHER)
    best = boxes.new_full(usable.shape, -1)
    nearest = claimant = torch.zeros_like(usable, dtype=torch.long)
    for first, chunk in _chunks(truth, len(boxes)):
        overlaps = iou(chunk, boxes).masked_fill_(~usable, -1)
        value, index = overlaps.max(dim=0)
        nearest = torch.where(value > best, index + (first + 1), nearest)
        best = torch.maximum(best, value)
        if low_quality is not None:
            top = overlaps.amax(dim=1, keepdim=True)
            numbers = torch.arange(first + 1, first + 1 + len(chunk), device=boxes.device)
            claims = (overlaps == top) * (numbers[:, None] * (top >= low_quality)).int()
            claimant = torch.maximum(claimant, claims.amax(dim=0))  # the last object wins
    matches = torch.where((best >= negative[0]) & (best < negative[1]), BACKGROUND, NEITHER)
    matches = torch.where(claimant > 0, claimant, torch.where(best >= positive, nearest, matches))
    return matches.masked_fill_(~usable, NEITHER)


def _by_kernels(
    boxes: Tensor, usable: Tensor, truth: Tensor, counts: Sequence[int], rules: Rules
) -> Tensor:
    """Never stores the IoU matrix. With `low_quality`, it computes each IoU twice instead."""
    positive, negative, low_quality = rules
    if not truth.numel() or not boxes.numel():
        return torch.where(usable, BACKGROUND, NEITHER)
    bounds = upload(list(accumulate(counts, initial=0)), boxes.device, torch.int32)
    pairs, tops = (boxes, usable.contiguous(), truth.contiguous(), bounds), None
    if low_quality is not None:
        tops = torch.ops.rdnet_mm.top_overlaps(*pairs).amax(dim=1)
    return torch.ops.rdnet_mm.box_matches(*pairs, tops, positive, *negative, low_quality or 0.0)


def _example(example: Example) -> tuple[Any, ...]:
    count, counts = 2**17 if example.large else 333, [19, 0, 3]
    boxes, truth = example_boxes(example, 3, count), example_boxes(example, sum(counts))
    return boxes, example.integers(9, 3, count) > 0, truth, counts, Rules(0.7, (0.0, 0.3), 0.3)


match_boxes = FastOp(
    'box matching', match_boxes_reference, match_boxes_reference, _example, _by_kernels
)


def covered(boxes: Tensor, regions: Tensor, threshold: float, of_boxes: bool) -> Tensor:
    """Which of (K, 4) boxes share more than `threshold` of an area with one of (M, 4) regions.

    That area is the box's own if `of_boxes`, and otherwise the region's.
    """
    found = boxes.new_zeros(len(boxes), dtype=torch.bool)
    for _, chunk in _chunks(regions, len(boxes)):
        whole = areas(boxes) if of_boxes else areas(chunk)[:, None]
        found |= (intersections(chunk, boxes) / whole.clamp(min=SMALLEST_AREA) > threshold).any(0)
    return found


def _chunks(objects: Tensor, boxes: int) -> Iterator[tuple[int, Tensor]]:
    step = max(CHUNK_PAIRS // max(boxes, 1), 1)
    return ((first, objects[first : first + step]) for first in range(0, len(objects), step))


def sample_matches(
    matches: Tensor, total: int, positives: int, negatives_per_positive: float = -1
) -> tuple[Tensor, Tensor]:
    """A uniform sample of each row of (N, K) matches, by the rules of mmdet's `RandomSampler`.

    It takes up to `positives` matched boxes, and fills up to `total` with background boxes.

    Returns:
        The (N, S) indices of the sampled boxes, and their matches. S depends only on shapes, to
        avoid a GPU sync, so a row has unused slots, which match `NEITHER`.
    """
    keys = _random_keys(matches)

    def draw(wanted: Tensor, most: int) -> tuple[Tensor, Tensor]:
        key, index = torch.where(wanted, keys, -1).topk(min(most, keys.shape[1]))
        return index, key >= 0

    objects, is_object = draw(matches > BACKGROUND, positives)
    background, is_background = draw(matches == BACKGROUND, total)
    found = is_object.sum(dim=1, keepdim=True)
    room = total - found
    if negatives_per_positive >= 0:
        room = torch.minimum(room, (found.clamp(min=1).double() * negatives_per_positive).long())
    is_background &= torch.arange(background.shape[1], device=keys.device) < room
    index, taken = torch.cat([objects, background], 1), torch.cat([is_object, is_background], 1)
    return index, torch.where(taken, matches.gather(1, index), NEITHER)


def _random_keys(like: Tensor) -> Tensor:
    return torch.rand(like.shape, device=like.device)
