"""The configs that `new` and `swap` write for classification."""

from typing import Any

from mmengine.config import Config

from rdnet_mm.cfg.walk import type_name
from rdnet_mm.data.survey import Survey
from rdnet_mm.tasks.recipe import Pipelines, Recipe, multiple_of_32


def _adapt(cfg: Config, found: Survey, short: int, long: int) -> Pipelines:
    size = multiple_of_32(short, 64, 224)
    resize = {'backend': 'pillow', 'interpolation': 'bicubic'}
    train = [
        {'type': 'RandomResizedCrop', 'scale': size, 'crop_ratio_range': (0.35, 1.0), **resize},
        {'type': 'RandomFlip', 'prob': 0.5},
        {'type': 'PackInputs'},
    ]
    test = [
        {'type': 'ResizeEdge', 'scale': int(size / 0.9), **resize},
        {'type': 'RoundedCenterCrop', 'crop_size': size},
        {'type': 'PackInputs'},
    ]
    topk = (1, 5) if len(found.classes) > 5 else (1,)
    cfg.model.head.topk = cfg.val_evaluator.topk = cfg.test_evaluator.topk = topk
    cfg.model.head.loss = {'type': 'LabelSmoothLoss', 'label_smooth_val': 0.1}
    return train, test, f'crops of {size}×{size}'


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
    dataset_type='ClassFolderDataset',
    epochs=30,
    max_batch=64,
    best_metric='accuracy/top1',
    trial_size=224,
    to_rgb_key='to_rgb',
    fit_pooling=_fit_pooling,
)
