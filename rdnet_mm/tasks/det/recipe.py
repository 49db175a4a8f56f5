"""The configs that `new` and `swap` write for object detection and instance segmentation."""

from math import ceil
from typing import Any

from mmengine.config import Config

from rdnet_mm.data.formats.coco import COCO_LIMIT
from rdnet_mm.data.survey import Survey
from rdnet_mm.tasks.recipe import Pipelines, Recipe, multiple_of_32


def _base_config(found: Survey) -> str:
    family = 'mask' if found.has_masks else 'faster'
    return f'mmdet::{family}_rcnn/{family}-rcnn_r50_fpn_1x_coco.py'


def _adapt(cfg: Config, found: Survey, short: int, long: int) -> Pipelines:
    side = multiple_of_32(short * 1.5, 128, 800)
    scale = min(round(long * side / short), 1333), side
    labels = {'type': 'LoadAnnotations', 'with_bbox': True, 'with_mask': found.has_masks}
    train = [
        labels,
        {'type': 'RandomResize', 'scale': scale, 'ratio_range': (0.7, 1.1), 'keep_ratio': True},
        {'type': 'RandomFlip', 'prob': 0.5},
        {'type': 'PackDetInputs'},
    ]
    pack = cfg.test_dataloader.dataset.pipeline[-1]
    test = [{'type': 'Resize', 'scale': scale, 'keep_ratio': True}, labels, pack]
    for metric in cfg.val_evaluator, cfg.test_evaluator:
        metric.update(type='CocoFileMetric', ann_file=None)  # it reads the data set's file
    if found.most_objects > COCO_LIMIT:
        _keep_more_boxes(cfg.model, ceil(1.5 * found.most_objects / 100) * 100)
    return train, test, f'images of up to {scale[0]}×{scale[1]}'


def _keep_more_boxes(model: Any, most: int) -> None:
    """Let the detector give `most` boxes for an image, from twice as many proposals."""
    model.test_cfg.rcnn.max_per_img = most
    for proposals in model.train_cfg.rpn_proposal, model.test_cfg.rpn:
        proposals.max_per_img = max(proposals.max_per_img, 2 * most)
        proposals.nms_pre = max(proposals.nms_pre, 4 * most)


RECIPE = Recipe(
    base_config=_base_config,
    adapt=_adapt,
    dataset_type='CocoFileDataset',
    epochs=36,
    max_batch=16,
    best_metric='coco/bbox_mAP',
    trial_size=320,
    # Keep the images that have no objects: they show the model what background looks like.
    train_options={'filter_cfg': None},
)
