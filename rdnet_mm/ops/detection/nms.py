"""Non-maximum suppression of many groups of boxes at once."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import torchvision
from torch import Tensor

from rdnet_mm.ops.checking import Example
from rdnet_mm.ops.detection.boxes import example_boxes
from rdnet_mm.ops.dispatch import FastOp
from rdnet_mm.ops.transfer import upload

#: The kernel gives a group one thread block. A larger group is better spread over the whole GPU.
LARGEST_GROUP = 4096


def grouped_nms_reference(
    boxes: Tensor, usable: Tensor, sizes: Sequence[int], threshold: float
) -> Tensor:
    """Which of (N, K, 4) boxes survive, as an (N, K) mask.

    Each row is cut into groups of `sizes`, and each group is in order of falling score. A box
    survives if it is `usable` and its IoU with each earlier survivor is at most `threshold`.
    """
    boxes = torch.where(usable[..., None], boxes, 0)  # a box with no area suppresses nothing
    ranks = torch.arange(max(sizes), 0, -1, dtype=boxes.dtype, device=boxes.device)
    kept = torch.zeros_like(usable)
    for row, flags in zip(boxes, kept, strict=True):
        for group, survivors in zip(row.split(list(sizes)), flags.split(list(sizes)), strict=True):
            survivors.index_fill_(0, torchvision.ops.nms(group, ranks[: len(group)], threshold), 1)
    return kept & usable


def _by_kernel(boxes: Tensor, usable: Tensor, sizes: Sequence[int], threshold: float) -> Tensor:
    """Runs all groups in one launch, without a GPU sync."""
    if max(sizes) > LARGEST_GROUP:
        return grouped_nms_reference(boxes, usable, sizes, threshold)
    bounds = upload(list(accumulate(sizes, initial=0)), boxes.device, torch.int32)
    boxes, usable = boxes.contiguous(), usable.contiguous()
    return torch.ops.rdnet_mm.nms_survivors(boxes, usable, bounds, threshold)


def _example(example: Example) -> tuple[Any, ...]:
    sizes = [2000, 2000, 2000, 2000, 700] if example.large else [150, 1, 70]
    shape = 2, sum(sizes)
    return example_boxes(example, *shape), example.integers(9, *shape) > 0, sizes, 0.5


grouped_nms = FastOp('NMS', grouped_nms_reference, grouped_nms_reference, _example, _by_kernel)
