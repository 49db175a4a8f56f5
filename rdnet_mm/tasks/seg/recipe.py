"""The configs that `new` and `swap` write for semantic segmentation."""

from typing import Any

import numpy as np
from mmengine.config import Config

from rdnet_mm.data.survey import Survey
from rdnet_mm.tasks.recipe import Inputs, Pipelines, Recipe, multiple_of_32

_LONGEST_SHORT_SIDE = 1024


def _adapt(cfg: Config, found: Survey, inputs: Inputs) -> Pipelines:
    short, long = inputs.short, inputs.long
    factor = 1 if inputs.native else float(np.clip(short, 64, _LONGEST_SHORT_SIDE)) / short
    scale = round(long * factor), round(short * factor)
    side = multiple_of_32(scale[1], 64, 512)
    cfg.model.data_preprocessor.size = crop = side, side
    cfg.model.test_cfg = {'mode': 'slide', 'crop_size': crop, 'stride': (side * 2 // 3,) * 2}
    # The base's TTA pipeline would read the masks as ADE20K's. Without one, `--tta` only flips.
    cfg.tta_pipeline = None
    load, pack = {'type': 'LoadMask'}, {'type': 'PackSegInputs'}
    augment: list[Any] = [{'type': 'RandomFlip', 'prob': 0.5}]
    if not inputs.stats:
        augment.append({'type': 'PhotoMetricDistortion'})
    if inputs.native:
        train = [load, {'type': 'CropAroundPixels', 'crop_size': crop}, *augment, pack]
        return Pipelines(train, [load, pack], f'crops of {side}×{side}', short * long / side**2)
    train = [
        load,
        {'type': 'RandomResize', 'scale': scale, 'ratio_range': (0.5, 2.0), 'keep_ratio': True},
        {'type': 'FastRandomCrop', 'crop_size': crop, 'cat_max_ratio': 0.75},
        *augment,
        pack,
    ]
    test = [{'type': 'Resize', 'scale': scale, 'keep_ratio': True}, load, pack]
    summary = f'crops of {side}×{side} from images of about {scale[0]}×{scale[1]}'
    return Pipelines(train, test, summary)


def _try_training(model: Any, batch: dict[str, Any]) -> None:
    """Compute the loss, since only training runs the auxiliary heads."""
    preprocessor = model.data_preprocessor
    preprocessor.size, preprocessor.size_divisor = tuple(batch['inputs'][0].shape[1:]), None
    model(**preprocessor(batch, training=True), mode='loss')


RECIPE = Recipe(
    base_config=lambda _: 'mmseg::upernet/upernet_r50_4xb4-160k_ade20k-512x512.py',
    adapt=_adapt,
    dataset_type='MaskFolderDataset',
    epochs=100,
    max_batch=16,
    best_metric='mIoU',
    trial_size=128,
    largest_fit=(np.inf, _LONGEST_SHORT_SIDE),
    try_training=_try_training,
)
