"""A Faster, Mask or Cascade R-CNN as one graph, from an image to its final detections.

The number of proposals is fixed, which runtimes handle best. A row that mmdet would have dropped
stays, with the score `ABSENT`, until the detections are chosen.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.models import CascadeRoIHead, SingleRoIExtractor
from torch import Tensor, nn

from rdnet_mm.ops.detection import boxes as box_ops
from rdnet_mm.tasks.det.export.check import PROBES, THRESHOLD, check_detector
from rdnet_mm.tasks.det.export.operators import ABSENT, TRANSLATIONS, roi_features, suppress
from rdnet_mm.tasks.det.export.support import stages
from rdnet_mm.tasks.export import Graph, replace_layers

Maps = Sequence[Tensor]


class WholeDetector(Graph):
    """Takes (1, C, H, W). Gives (D, 4) boxes, (D,) scores and labels, and maybe (D, h, w) masks."""

    batched, pads = False, True
    probes, translations = PROBES, TRANSLATIONS

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.model = model
        self.outputs = ['boxes', 'scores', 'labels', *['masks'] * model.roi_head.with_mask]
        self.constants = {THRESHOLD: model.roi_head.test_cfg.score_thr}

    def prepare(self) -> None:
        super().prepare()
        replace_layers(self, SingleRoIExtractor, _Extractor)

    def check(self, file: Path, suffix: str, trials: Sequence[Tensor], tolerance: float) -> float:
        return check_detector(file, self.model, trials, tolerance)

    def forward(self, images: Tensor, *constants: Tensor) -> tuple[Tensor, ...]:
        head, (threshold,) = self.model.roi_head, constants
        # Boxes are clipped to the image as it is before padding.
        size = torch.stack([images.new_full((), side) for side in images.shape[:1:-1]])
        maps = self.trunk(_padded(images, self.model.data_preprocessor))
        proposals, objectness = _propose(self.model.rpn_head, maps, size)

        boxes, scores = _classify(head, maps, proposals, size)
        scores = torch.where((scores > threshold) & (objectness != ABSENT), scores, ABSENT)
        boxes, scores, labels = _select(boxes, scores, head.test_cfg)
        found = (scores != ABSENT).nonzero()[:, 0]
        outputs = [boxes[found], scores[found], labels[found]]
        if head.with_mask:
            # The first row always goes through the mask head: some layers fail on an empty batch.
            rows = ((scores != ABSENT) | (torch.arange(len(scores)) == 0)).nonzero()[:, 0]
            torch._check(rows.shape[0] > 0)
            outputs.append(_masks(head, maps, boxes[rows], labels[rows])[found])
        return *outputs, proposals, objectness


def _padded(images: Tensor, preprocessor: Any) -> Tensor:
    step = preprocessor.pad_size_divisor
    below, right = ((side + step - 1) // step * step - side for side in images.shape[2:])
    return F.pad(images, (0, right, 0, below), value=preprocessor.pad_value)


def _propose(head: Any, maps: Maps, size: Tensor) -> tuple[Tensor, Tensor]:
    """The RPN's (R, 4) proposals and their (R,) scores."""
    cfg, levels = head.test_cfg, []
    for level, (logits, deltas) in enumerate(zip(*head(maps), strict=True)):
        anchors = head.prior_generator.single_level_grid_priors(
            logits.shape[2:], level, device='cpu'
        )
        # With this padding, a small map has `nms_pre` rows too.
        scores = F.pad(
            logits.permute(0, 2, 3, 1).flatten().sigmoid(), (0, cfg.nms_pre), value=ABSENT
        )
        scores, best = scores.topk(cfg.nms_pre)
        best = torch.where(scores != ABSENT, best, 0)
        levels.append((anchors[best], deltas.permute(0, 2, 3, 1).reshape(-1, 4)[best], scores))
    anchors, deltas, scores = map(torch.stack, zip(*levels, strict=True))
    boxes = _decode(head.bbox_coder, anchors, deltas, size)
    if (smallest := cfg.get('min_bbox_size', -1)) >= 0:
        scores = torch.where(box_ops.sides(boxes).amin(dim=2) > smallest, scores, ABSENT)
    return _select(boxes, scores, cfg)[:2]


def _classify(head: Any, maps: Maps, boxes: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
    """Each class's (classes, R, 4) boxes and (classes, R) scores, for (R, 4) proposals."""
    box_heads, logits = stages(head, 'bbox_head'), []
    for stage, box_head in enumerate(box_heads):
        results = _at_stage(head, '_bbox_forward', stage)(maps, _rois(boxes))
        logits.append(results['cls_score'])
        deltas = results['bbox_pred'].unflatten(1, (-1, 4)).transpose(0, 1)
        by_class = _decode(box_head.bbox_coder, boxes, deltas, size)
        by_class = by_class.expand(box_head.num_classes, -1, -1)
        # A cascade's next stage takes the box of the likeliest class.
        boxes = by_class[logits[-1][:, :-1].argmax(dim=1), torch.arange(len(boxes))]
    return by_class, torch.stack(logits).mean(dim=0).softmax(dim=1)[:, :-1].T


def _select(boxes: Tensor, scores: Tensor, cfg: Any) -> tuple[Tensor, Tensor, Tensor]:
    """NMS within each group of (G, K, 4) boxes. The best rows' boxes, scores and groups."""
    groups, count = scores.shape
    scores = suppress(boxes, scores, cfg.nms['iou_threshold'], min(cfg.max_per_img, count))
    scores, best = scores.flatten().topk(min(cfg.max_per_img, groups * count))
    return boxes.flatten(0, 1)[best], scores, torch.arange(groups).repeat_interleave(count)[best]


def _masks(head: Any, maps: Maps, boxes: Tensor, labels: Tensor) -> Tensor:
    """The (D, h, w) probabilities of each box's class, averaged over a cascade's stages."""
    masks = []
    for stage, mask_head in enumerate(stages(head, 'mask_head')):
        logits = _at_stage(head, '_mask_forward', stage)(maps, _rois(boxes))['mask_preds']
        channels = 0 if mask_head.class_agnostic else labels
        masks.append(logits[torch.arange(labels.shape[0]), channels].sigmoid())
    return torch.stack(masks).mean(dim=0)


def _decode(coder: Any, priors: Tensor, deltas: Tensor, size: Tensor) -> Tensor:
    boxes = box_ops.decode(priors, deltas, coder.means, coder.stds)
    return box_ops.clip(boxes, size) if coder.clip_border else boxes


def _at_stage(head: Any, method: str, stage: int) -> Any:
    run = getattr(head, method)
    return partial(run, stage) if isinstance(head, CascadeRoIHead) else run


def _rois(boxes: Tensor) -> Tensor:
    """mmdet puts the index of the image before each box."""
    return F.pad(boxes, (1, 0))


class _Extractor(nn.Module):
    """Stands in for a `SingleRoIExtractor`."""

    def __init__(self, stock: SingleRoIExtractor) -> None:
        super().__init__()
        self.num_inputs, self.levels_of = stock.num_inputs, stock.map_roi_levels
        self.scales = [layer.spatial_scale for layer in stock.roi_layers]
        self.size, self.samples = (
            stock.roi_layers[0].output_size,
            stock.roi_layers[0].sampling_ratio,
        )

    def forward(self, maps: Maps, rois: Tensor) -> Tensor:
        levels, scales = self.levels_of(rois, len(maps)), self.scales[: len(maps)]
        return roi_features(list(maps), rois[:, 1:], levels, scales, self.size, self.samples)
