"""The `Task` for object detection and instance segmentation."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.structures import InstanceData, PixelData

from rdnet_mm.cfg.walk import coco_datasets, datasets, has_mask_head, type_name
from rdnet_mm.data.formats.coco import COCO_LIMIT, CocoFile
from rdnet_mm.data.labels import Labels
from rdnet_mm.errors import UserError
from rdnet_mm.tasks.base import Shape, Task, dump_predictions
from rdnet_mm.tasks.det.checks import data_problems, use_safe_coco_types
from rdnet_mm.tasks.det.export import EXPORTER
from rdnet_mm.tasks.det.inference import DetInference, labels_of
from rdnet_mm.tasks.det.mask_loss import skip_unlabelled_masks
from rdnet_mm.tasks.det.recipe import RECIPE

_COCO_IDS = [i for i in range(1, 91) if i not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]


def _random_sample(shape: Shape, classes: int, count: int = 7) -> Any:
    """A COCO image has 7 objects on average."""
    from mmdet.structures import DetDataSample
    from mmdet.structures.bbox import HorizontalBoxes
    from mmdet.structures.mask import BitmapMasks

    half = torch.tensor(shape[::-1]) / 2
    corners = torch.rand(count, 2) * half
    boxes = torch.cat([corners, corners + (0.1 + 0.9 * torch.rand(count, 2)) * half], dim=1)
    masks = np.zeros((count, *shape), dtype=np.uint8)
    for mask, (left, top, right, bottom) in zip(masks, boxes.int().tolist(), strict=True):
        mask[top:bottom, left:right] = 1
    labels = torch.randint(classes, (count,))
    return DetDataSample(
        gt_instances=InstanceData(
            bboxes=HorizontalBoxes(boxes), labels=labels, masks=BitmapMasks(masks, *shape)
        ),
        ignored_instances=InstanceData(bboxes=HorizontalBoxes(boxes[:0]), labels=labels[:0]),
        gt_sem_seg=PixelData(sem_seg=torch.zeros(1, *shape, dtype=torch.long)),
    )


def _truth(sample: Any) -> Labels:
    found = sample.gt_instances.cpu()
    masks = found.masks.to_ndarray().astype(bool) if 'masks' in found else None
    boxes = getattr(found.bboxes, 'tensor', found.bboxes)
    return Labels(classes=found.labels.numpy(), boxes=boxes.numpy(), masks=masks)


def _make_data_safe(loader: Any, metrics: list[Any]) -> None:
    use_safe_coco_types(loader, metrics)
    is_coco = 'CocoFileMetric' in map(type_name, metrics)
    for dataset in datasets(loader) if is_coco else ():
        for step in (dataset.get('pipeline') or [])[-2:-1]:
            if (
                isinstance(step, dict)
                and step.get('with_mask')
                and type_name(step) == 'LoadAnnotations'
            ):
                step['type'] = 'mmdet.LoadTestAnnotations'


def _tta_model(cfg: Config) -> dict[str, Any]:
    if has_mask_head(cfg):
        raise UserError('mmdet cannot merge masks over augmentations. Test without --tta.')
    limits = cfg.model.get('test_cfg') or {}
    most = (limits.get('rcnn') or limits).get('max_per_img', COCO_LIMIT)
    nms = {'type': 'nms', 'iou_threshold': 0.5}
    return {'type': 'DetTTAModel', 'tta_cfg': {'nms': nms, 'max_per_img': most}}


def _category_ids(cfg: Config, classes: Sequence[str]) -> Iterable[int]:
    for _, file in coco_datasets(cfg, ('test',)):
        with suppress(UserError):  # the file is missing, or has other classes
            return CocoFile(file).select(classes, training=True)
    is_coco = len(classes) == 80 and (classes[0], classes[-1]) == ('person', 'toothbrush')
    return _COCO_IDS if is_coco else range(1, len(classes) + 1)


def _coco_results(labels: Any, ids: Sequence[int], names: Sequence[str]) -> list[Any]:
    rows = zip(labels.classes.tolist(), labels.scores.tolist(), labels.boxes.tolist(), strict=True)
    entries = [
        {'category_id': ids[label], 'score': score, 'bbox': [x, y, right - x, bottom - y]}
        for label, score, (x, y, right, bottom) in rows
    ]
    if labels.run_lengths is not None:
        for entry, code in zip(entries, labels.run_lengths.coco(), strict=True):
            entry['segmentation'] = {'size': code['size'], 'counts': code['counts'].decode()}
    return entries


def _forward(model: Any, data: Any) -> Any:
    """A two-stage detector runs its box heads on all of its proposals, and its mask heads on 100.

    mmdet 3's own `tensor` mode would give a cascade's mask heads every proposal.
    """
    from mmdet.models import CascadeRoIHead, StandardRoIHead

    from rdnet_mm.models.roi_heads import BatchedCascadeRoIHead, BatchedStandardRoIHead

    head: Any = getattr(model, 'roi_head', None)
    plain = StandardRoIHead, CascadeRoIHead, BatchedStandardRoIHead, BatchedCascadeRoIHead
    if type(head) not in plain:  # subclasses, such as HTC's, have more branches to run
        return model(**data, mode='tensor')
    features = model.extract_feat(data['inputs'])
    (proposals,) = model.rpn_head.predict(features, data['data_samples'])
    rois = torch.nn.functional.pad(proposals.bboxes, (1, 0))  # a first column for the image index
    stages = [[i] for i in range(head.num_stages)] if hasattr(head, 'num_stages') else [[]]
    for stage in stages:
        head._bbox_forward(*stage, features, rois)
        if head.with_mask:
            head._mask_forward(*stage, features, rois[:100])
    return None


TASK = Task(
    name='det',
    toolbox='mmdet',
    title='Object detection',
    unit='Instances',
    modules=(
        'models.detectors',
        *(f'tasks.det.{name}' for name in ('datasets', 'metrics', 'large_masks', 'val_loss')),
    ),
    recipe=RECIPE,
    demo_goals={'coco/bbox_mAP_50': 0.8, 'coco/segm_mAP_50': 0.8},
    paper_shape=lambda cfg: (800, 1280),
    input_shape=lambda cfg: (512, 640),
    sizes_vary=True,
    random_sample=_random_sample,
    truth=_truth,
    prediction=lambda sample, min_score, top: labels_of(sample).confident(min_score),
    fast_types={
        'SingleRoIExtractor': 'Float32RoIExtractor',
        'RPNHead': 'SparseRPNHead',
        **{name: f'Fast{name}' for name in ('FPN', 'DetDataPreprocessor', 'FCNMaskHead')},
        **{name: f'Batched{name}' for name in ('StandardRoIHead', 'CascadeRoIHead')},
        **{name: f'Fused{name}' for name in ('FasterRCNN', 'MaskRCNN', 'CascadeRCNN')},
    },
    safe_types={'SingleRoIExtractor': 'mmdet.Float32RoIExtractor'},
    make_data_safe=_make_data_safe,
    data_problems=data_problems,
    prepare_model=skip_unlabelled_masks,
    hooks={'loss': {'type': 'mmdet.DetLossHook'}},
    trial_metrics=('CocoFileMetric',),
    inference=DetInference(),
    tta_model=_tta_model,
    visualizer='DetLocalVisualizer',
    keep_predictions=partial(dump_predictions, kind='mmdet.DumpDetections'),
    category_ids=_category_ids,
    json_entries=_coco_results,
    exporter=EXPORTER,
    forward=_forward,
)
