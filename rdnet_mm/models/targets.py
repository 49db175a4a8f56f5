"""Batched versions of mmdet's assigner, sampler and box coder, which never sync with the GPU."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from mmdet.models.task_modules import (
    BboxOverlaps2D,
    DeltaXYWHBBoxCoder,
    MaxIoUAssigner,
    RandomSampler,
)
from torch import Tensor

from rdnet_mm.ops.detection.matching import Rules, covered, match_boxes, sample_matches
from rdnet_mm.ops.transfer import upload


def can_batch(assigner: Any, sampler: Any) -> bool:
    """Whether `Truth.match` and `sample` follow the rules of these two."""
    return (
        type(assigner) is MaxIoUAssigner
        and type(sampler) is RandomSampler
        and type(assigner.iou_calculator) is BboxOverlaps2D
        and assigner.iou_calculator.dtype is None
        and assigner.perm_repeat_gt_cfg is None
        and isinstance(assigner.neg_iou_thr, float | tuple)
        and (
            not assigner.match_low_quality
            or (assigner.gt_max_assign_all and assigner.min_pos_iou >= 0)
        )
    )


def is_plain_coder(coder: Any) -> bool:
    """Whether `rdnet_mm.ops.detection.boxes` encodes and decodes as `coder` does."""
    return type(coder) is DeltaXYWHBBoxCoder and not (coder.add_ctr_clamp or coder.use_box_type)


def are_plain_boxes(instances: Sequence[Any]) -> bool:
    """Whether each of `instances` holds its boxes as a (K, 4) float32 or float64 tensor."""
    return all(
        isinstance(boxes, Tensor) and boxes.shape[1:] == (4,) and boxes.element_size() >= 4
        for boxes in (each.bboxes for each in instances)
    )


def keeps_methods(part: Any, stock: type, *names: str) -> bool:
    """Whether `part` is a `stock` that overrides none of the methods that we would bypass."""
    return isinstance(part, stock) and all(
        getattr(getattr(part, name), '__func__', None) is getattr(stock, name) for name in names
    )


def image_sizes(metas: Sequence[Any], like: Tensor, key: str = 'img_shape') -> Tensor:
    """The images' (N, 2) widths and heights, with the device and dtype of `like`."""
    return upload([meta[key][1::-1] for meta in metas], like.device, like.dtype)


class Truth:
    """The ground-truth objects of a batch, concatenated over its images.

    Attributes:
        boxes: (G, 4).
        counts: How many of them each image has.
        starts: The index in `boxes` of each image's first object.
    """

    def __init__(self, data_samples: Sequence[Any]) -> None:
        self.instances = [sample.gt_instances for sample in data_samples]
        self.ignored = [sample.get('ignored_instances') for sample in data_samples]
        self.boxes = torch.cat([each.bboxes for each in self.instances])
        self.counts = [len(each.bboxes) for each in self.instances]
        self.starts = list(accumulate(self.counts[:-1], initial=0))

    def match(self, assigner: MaxIoUAssigner, boxes: Tensor, usable: Tensor) -> Tensor:
        """The (N, K) `gt_inds` that `assigner` gives to the `usable` ones of (N, K, 4) boxes."""
        if assigner.ignore_iof_thr > 0:
            usable = usable.clone()
            rule = assigner.ignore_iof_thr, assigner.ignore_wrt_candidates
            for image, ignored in enumerate(self.ignored):
                # In an image with no objects, mmdet takes even an ignored region for background.
                if ignored is not None and self.counts[image]:
                    usable[image] &= ~covered(boxes[image], ignored.bboxes, *rule)
        negative = assigner.neg_iou_thr
        if not isinstance(negative, tuple):
            negative = 0.0, negative
        low_quality = assigner.min_pos_iou if assigner.match_low_quality else None
        rules = Rules(assigner.pos_iou_thr, negative, low_quality)
        return match_boxes(boxes, usable, self.boxes, self.counts, rules)


def sample(sampler: RandomSampler, matches: Tensor) -> tuple[Tensor, Tensor]:
    """`sample_matches` with the settings of `sampler`."""
    positives = int(sampler.num * sampler.pos_fraction)
    return sample_matches(matches, sampler.num, positives, sampler.neg_pos_ub)
