"""The configs that `new` and `swap` write for classification."""

from typing import Any

import numpy as np
from mmengine.config import Config

from rdnet_mm.cfg.walk import type_name
from rdnet_mm.data.survey import Survey
from rdnet_mm.errors import UserError
from rdnet_mm.tasks.recipe import Choices, Inputs, Pipelines, Recipe, class_weights, multiple_of_32

#: Photos are at most 16:9. A square crop of a longer image would cut off about half of it or more.
_LONGEST_TO_CROP = 1.8


def _adapt(cfg: Config, found: Survey, inputs: Inputs) -> Pipelines:
    topk = (1, 5) if len(found.classes) > 5 else (1,)
    cfg.model.head.topk = cfg.val_evaluator.topk = cfg.test_evaluator.topk = topk
    # Pillow resizes only 8-bit photos.
    resize = {'backend': 'cv2' if inputs.stats else 'pillow', 'interpolation': 'bicubic'}
    flip, pack = {'type': 'RandomFlip', 'prob': 0.5}, {'type': 'PackInputs'}
    sides = np.sort(found.sizes, axis=1)
    if np.percentile(sides[:, 1] / sides[:, 0], 75) > _LONGEST_TO_CROP:
        height, width = _whole_size(found.sizes, inputs.size)
        whole = {'type': 'Resize', 'scale': (width, height), **resize}
        summary = f'whole images at {width}×{height}, since they are far from square'
        return Pipelines([whole, flip, pack], [whole, pack], summary)
    size = inputs.size or multiple_of_32(inputs.short, 64, 224)
    crop = {'type': 'RandomResizedCrop', 'scale': size, 'crop_ratio_range': (0.35, 1.0), **resize}
    test = [
        {'type': 'ResizeEdge', 'scale': int(size / 0.9), **resize},
        {'type': 'RoundedCenterCrop', 'crop_size': size},
        pack,
    ]
    return Pipelines([crop, flip, pack], test, f'crops of {size}×{size}')


def _whole_size(sizes: list[tuple[int, int]], side: int | None) -> list[int]:
    """The typical (height, width), with about as many pixels as `side`², or at most 224²."""
    typical = np.exp(np.log(sizes).mean(axis=0))
    mean_side = np.sqrt(typical.prod())
    typical *= (side or min(mean_side, 224)) / mean_side
    return [multiple_of_32(length + 16, 32, 4 * (side or 256)) for length in typical]


def _fit_training(cfg: Config, found: Survey, choices: Choices, samples: int) -> list[str]:
    if choices.loss:
        raise UserError('--loss is for segmentation. A classifier trains with cross-entropy.')
    if choices.class_weights != 'auto':
        cfg.model.head.loss = {'type': 'LabelSmoothLoss', 'label_smooth_val': 0.1}
        return []
    # No smoothing: the weights would multiply it, and pull every image towards the rare classes.
    cfg.model.head.loss = {'type': 'CrossEntropyLoss', 'class_weight': class_weights(found.counts)}
    return ['class weights']


def _fit_pooling(model: Any, old_backbone_pools: bool, new_backbone_pools: bool) -> bool:
    """Keep exactly one global pooling before a head that reads a vector. Says if the head does."""
    neck = model.get('neck')
    neck_pools = isinstance(neck, dict) and type_name(neck) == 'GlobalAveragePooling'
    if neck_pools and new_backbone_pools:
        model.neck = None
    elif old_backbone_pools and not new_backbone_pools and not neck:
        model.neck = {'type': 'GlobalAveragePooling'}
    return old_backbone_pools or neck_pools


RECIPE = Recipe(
    base_config=lambda _: 'mmpretrain::resnet/resnet50_8xb32_in1k.py',
    adapt=_adapt,
    fit_training=_fit_training,
    dataset_type='ClassFolderDataset',
    epochs=30,
    max_batch=64,
    short_run_lrs=(3e-4, 3e-3),
    best_metric='accuracy/top1',
    trial_size=224,
    to_rgb_key='to_rgb',
    fit_pooling=_fit_pooling,
)
