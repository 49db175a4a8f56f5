"""The configs that `new` and `swap` write for object detection and instance segmentation."""

from math import ceil
from typing import Any

import numpy as np
from mmengine.config import Config

from rdnet_mm.data.formats.coco import COCO_LIMIT
from rdnet_mm.data.survey import Survey
from rdnet_mm.errors import UserError
from rdnet_mm.tasks.det.anchors import fit_anchors
from rdnet_mm.tasks.recipe import Choices, Inputs, Pipelines, Recipe, multiple_of_32

_LARGEST = 1333, 800
_FLIP, _PACK = {'type': 'RandomFlip', 'prob': 0.5}, {'type': 'PackDetInputs'}


def _base_config(found: Survey) -> str:
    family = 'mask' if found.has_masks else 'faster'
    return f'mmdet::{family}_rcnn/{family}-rcnn_r50_fpn_1x_coco.py'


def _adapt(cfg: Config, found: Survey, inputs: Inputs) -> Pipelines:
    for metric in cfg.val_evaluator, cfg.test_evaluator:
        metric.update(type='CocoFileMetric', ann_file=None)  # it reads the data set's labels
    labels = {'type': 'LoadAnnotations', 'with_bbox': True, 'with_mask': found.has_masks}
    return (_cropped if inputs.native else _resized)(cfg, found, inputs, labels)


def _resized(cfg: Config, found: Survey, inputs: Inputs, labels: dict[str, Any]) -> Pipelines:
    side = inputs.size or multiple_of_32(inputs.short * 1.5, 128, _LARGEST[1])
    longest = max(_LARGEST[0], side * _LARGEST[0] // _LARGEST[1])
    scale = min(round(inputs.long * side / inputs.short), longest), side
    factors = (np.array(sorted(scale)) / np.sort(found.sizes, axis=1)).min(axis=1)
    fit_anchors(cfg.model.rpn_head.anchor_generator, found.all_object_sizes(factors))
    _keep_enough_boxes(cfg.model, found.most_objects)
    resize = {'scale': scale, 'keep_ratio': True}
    train = [labels, {'type': 'RandomResize', 'ratio_range': (0.7, 1.1), **resize}, _FLIP, _PACK]
    test = [{'type': 'Resize', **resize}, labels, cfg.test_dataloader.dataset.pipeline[-1]]
    return Pipelines(train, test, f'images of up to {scale[0]}×{scale[1]}')


def _cropped(cfg: Config, found: Survey, inputs: Inputs, labels: dict[str, Any]) -> Pipelines:
    """Train on crops, and test on tiles that overlap by enough to show each object whole."""
    sizes = found.all_object_sizes()
    longest = float(np.percentile(sizes.max(axis=1), 99))
    side = multiple_of_32(4 * longest, 512, 1024)
    side = inputs.size or min(side, multiple_of_32(inputs.long + 31, 64, side))
    overlap = int(np.clip(1.25 * longest, side // 8, side // 2))
    crop = side, side
    cfg.model.test_cfg.tiles = {'crop_size': crop, 'stride': (side - overlap,) * 2}
    fit_anchors(cfg.model.rpn_head.anchor_generator, sizes)
    most = found.most_in_window(crop) if found.most_in_window else found.most_objects
    _keep_enough_boxes(cfg.model, most)
    train = [{'type': 'CropAroundObjects', 'crop_size': crop}, labels, _FLIP, _PACK]
    # The metric reads the true masks itself. As arrays, each would be as large as the image.
    test = [{**labels, 'with_mask': False}, cfg.test_dataloader.dataset.pipeline[-1]]
    # Most crops hold an object, so a sparse image is covered by as many crops as it has objects.
    crops = min(inputs.short * inputs.long / side**2, len(sizes) / len(found.sizes))
    return Pipelines(train, test, f'crops of {side}×{side}', crops)


def _keep_enough_boxes(model: Any, objects: int) -> None:
    """Let the detector give 1.5 boxes for each of `objects`, from twice as many proposals."""
    if objects <= COCO_LIMIT:
        return
    most = ceil(1.5 * objects / 100) * 100
    model.test_cfg.rcnn.max_per_img = most
    for proposals in model.train_cfg.rpn_proposal, model.test_cfg.rpn:
        proposals.max_per_img = max(proposals.max_per_img, 2 * most)
        proposals.nms_pre = max(proposals.nms_pre, 4 * most)


def _fit_training(cfg: Config, found: Survey, choices: Choices, samples: int) -> list[str]:
    if choices.loss:
        raise UserError("--loss is for segmentation. A detector's heads keep their own losses.")
    if choices.class_weights == 'auto':
        raise UserError(
            '--class-weights is for segmentation and classification. To show a detector its rare '
            "classes more often, wrap the training set in mmengine's `ClassBalancedDataset`."
        )
    return []


RECIPE = Recipe(
    base_config=_base_config,
    adapt=_adapt,
    fit_training=_fit_training,
    dataset_type='CocoFileDataset',
    epochs=36,
    max_batch=16,
    short_run_lrs=(5e-4, 5e-4),
    best_metric='coco/bbox_mAP',
    trial_size=320,
    largest_fit=_LARGEST,
    # Keep the images that have no objects: they show the model what background looks like.
    train_options={'filter_cfg': None},
)
