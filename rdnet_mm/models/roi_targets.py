"""The RoIs that a head trains on, and their box and mask losses, for a whole batch at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from mmcv.ops import roi_align
from mmdet.models.losses import accuracy
from mmdet.models.roi_heads import BBoxHead, FCNMaskHead
from mmdet.structures.mask import BitmapMasks
from torch import Tensor
from torch.nn.modules.utils import _pair

from rdnet_mm.models import targets
from rdnet_mm.ops.detection import boxes as box_ops
from rdnet_mm.ops.detection.matching import BACKGROUND, NEITHER
from rdnet_mm.ops.dispatch import upcast
from rdnet_mm.ops.transfer import upload


@dataclass
class Sampled:
    """R sampled boxes in mmdet's order: image by image, and within one the positives first.

    Attributes:
        rois: (R, 5): the image's index, then the box.
        labels: (R,) classes.
        positives: (P,) indices of the boxes that match an object.
        objects: (P,) indices of those objects in the batch.
        images, matches, is_truth: (R,) NumPy arrays: each box's image, its `gt_inds`, and whether
            it is a ground-truth box that was added as a proposal.
    """

    rois: Tensor
    labels: Tensor
    positives: Tensor
    objects: Tensor
    images: np.ndarray
    matches: np.ndarray
    is_truth: np.ndarray


def sample_rois(
    proposals: Sequence[Tensor], truth: targets.Truth, assigner: Any, sampler: Any, classes: int
) -> Sampled:
    """Assign and sample each image's (K, 4) proposals.

    This syncs with the GPU once to read the sample, so that the heads need not run on padding.
    """
    added = np.array(truth.counts if sampler.add_gt_as_proposals else [0] * len(truth.counts))
    lengths = added + [len(boxes) for boxes in proposals]
    width, device = int(lengths.max()), truth.boxes.device
    padding = proposals[0].new_zeros(width, 4)
    rows = zip(truth.instances, added, proposals, lengths, strict=True)
    pieces = []
    for instances, count, own, length in rows:
        pieces += [instances.bboxes[:count], own, padding[length:]]
    boxes = torch.cat(pieces).view(len(proposals), width, 4)

    # An added ground-truth box matches itself, and padding matches nothing. The rest are assigned.
    slot = np.arange(width)
    kinds = [slot < added[:, None], slot >= lengths[:, None]]
    known = upload(np.select(kinds, [slot + 1, NEITHER]), device)
    usable = known == 0
    matches = torch.where(usable, truth.match(assigner, boxes, usable), known)
    index, matches = torch.stack(targets.sample(sampler, matches)).cpu().numpy()

    taken = matches != NEITHER
    images, index, matches = taken.nonzero()[0], index[taken], matches[taken]
    order = np.lexsort((index, matches == BACKGROUND, images))
    images, index, matches = images[order], index[order], matches[order]
    is_truth, positives = index < added[images], np.flatnonzero(matches)
    objects = (np.take(truth.starts, images) + matches - 1)[positives]

    parts = images, index, positives, objects
    joined = upload(np.concatenate(parts), device)  # one copy to the device, not four
    row, column, positives, objects = joined.split([len(part) for part in parts])
    rois = torch.cat([row[:, None].to(boxes), boxes[row, column]], dim=1)
    found = torch.cat([each.labels for each in truth.instances]).long()[objects]
    labels = torch.full_like(row, classes).index_copy_(0, positives, found)
    return Sampled(rois, labels, positives, objects, images, matches, is_truth)


def is_plain_box_head(head: Any) -> bool:
    """Whether `box_losses` and `refine` give what the methods of `head` would."""
    methods = 'loss_and_target', 'get_targets', '_get_targets_single', 'loss', 'refine_bboxes'
    return (
        targets.keeps_methods(head, BBoxHead, *methods, 'regress_by_class')
        and head.with_cls
        and head.with_reg
        and targets.is_plain_coder(head.bbox_coder)
    )


def is_plain_mask_head(head: Any) -> bool:
    """Whether `mask_loss` gives what the methods of `head` would."""
    return targets.keeps_methods(head, FCNMaskHead, 'loss_and_target', 'get_targets')


def box_losses(
    head: BBoxHead,
    outputs: dict[str, Tensor],
    sampled: Sampled,
    truth: targets.Truth,
    pos_weight: float,
) -> dict[str, Tensor]:
    """What `head.loss_and_target` gives as `loss_bbox`, for its `cls_score` and `bbox_pred`."""
    scores, deltas = upcast(outputs['cls_score']), upcast(outputs['bbox_pred'])
    labels, rows, count = sampled.labels, sampled.positives, len(sampled.rois)
    losses: dict[str, Tensor] = {}
    if count:
        weighted = (sampled.matches > BACKGROUND) & (pos_weight > 0)
        weights = upload(np.where(weighted, pos_weight, 1), scores.device, sampled.rois.dtype)
        loss = head.loss_cls(scores, labels, weights, avg_factor=count, reduction_override=None)
        losses.update(loss if isinstance(loss, dict) else {'loss_cls': loss})
        if head.custom_activation:
            losses.update(head.loss_cls.get_accuracy(scores, labels))
        else:
            losses['acc'] = accuracy(scores, labels)
    if not len(rows):
        return {**losses, 'loss_bbox': deltas[:0].sum()}

    priors, wanted, coder = sampled.rois[rows, 1:], truth.boxes[sampled.objects], head.bbox_coder
    found = _of_class(head, deltas.index_select(0, rows), labels[rows])
    if head.reg_decoded_bbox:
        found = box_ops.decode(priors, found, coder.means, coder.stds)
    else:
        wanted = box_ops.encode(priors, wanted, coder.means, coder.stds)
    return {**losses, 'loss_bbox': head.loss_bbox(found, wanted, avg_factor=count)}


@torch.no_grad()
def refine(
    head: BBoxHead, outputs: dict[str, Tensor], sampled: Sampled, metas: Sequence[Any]
) -> list[Tensor]:
    """Each image's proposals for a cascade's next stage, as `head.refine_bboxes` makes them."""
    scores, labels, coder = outputs['cls_score'], sampled.labels, head.bbox_coder
    if head.custom_activation:
        scores = head.loss_cls.get_activation(scores)
    best = scores[:, : head.num_classes].argmax(1)  # background boxes use their likeliest class
    labels = torch.where(labels == head.num_classes, best, labels)
    deltas = _of_class(head, upcast(outputs['bbox_pred']), labels)
    boxes = box_ops.decode(sampled.rois[:, 1:], deltas, coder.means, coder.stds)
    if coder.clip_border:
        boxes = box_ops.clip(boxes, targets.image_sizes(metas, boxes)[sampled.rois[:, 0].long()])
    kept = np.flatnonzero(~sampled.is_truth)
    counts = np.bincount(sampled.images[kept], minlength=len(metas))
    return list(boxes[upload(kept, boxes.device)].split(counts.tolist()))


def _of_class(head: BBoxHead, deltas: Tensor, labels: Tensor) -> Tensor:
    """The (R, 4) deltas that `head` gives for `labels`."""
    if head.reg_class_agnostic:
        return deltas
    return deltas.unflatten(1, (-1, 4)).gather(1, labels[:, None, None].expand(-1, 1, 4))[:, 0]


def mask_loss(
    head: FCNMaskHead, logits: Tensor, sampled: Sampled, truth: targets.Truth, cfg: Any
) -> Tensor:
    """What `head.loss_and_target` gives as `loss_mask`, for the positives' `logits`."""
    if not len(logits):
        return logits.sum()
    labels = sampled.labels[sampled.positives]
    labels = torch.zeros_like(labels) if head.class_agnostic else labels
    return head.loss_mask(logits, _mask_targets(sampled, truth, cfg), labels)


def _mask_targets(sampled: Sampled, truth: targets.Truth, cfg: Any) -> Tensor:
    is_positive = sampled.matches > BACKGROUND
    images, objects = sampled.images[is_positive], sampled.matches[is_positive] - 1
    boxes = sampled.rois[sampled.positives, 1:]
    size, binary = _pair(cfg['mask_size']), not cfg.get('soft_mask_target', False)
    crops = []
    for image, own in enumerate(boxes.split(np.bincount(images).tolist())):
        if len(own):
            masks = truth.instances[image].masks
            own = box_ops.clip(own, upload([masks.width, masks.height], own.device, own.dtype))
            crops.append(_crop(masks, own, objects[images == image], size, binary))
    return torch.cat(crops).float()


def _crop(masks: Any, boxes: Tensor, objects: np.ndarray, size: Any, binary: bool) -> Tensor:
    if type(masks) is not BitmapMasks:  # polygons are drawn on the host
        crops = masks.crop_and_resize(boxes.cpu().numpy(), size, objects, binarize=binary)
        return upload(crops.to_ndarray(), boxes.device)
    # Each mask in use is sent once, however many boxes share it and however many others there are.
    used, which = np.unique(objects, return_inverse=True)
    # pycocotools decodes masks column by column, a layout that mmcv's compiled op would misread.
    bitmaps = upload(masks.masks[used], boxes.device).contiguous().to(boxes)[:, None]
    rois = torch.cat([upload(which[:, None], boxes.device, boxes.dtype), boxes], dim=1)
    crops = roi_align(bitmaps, rois, size, 1.0, 0, 'avg', True)[:, 0]
    return crops >= 0.5 if binary else crops
