"""The configs that `new` and `swap` write for semantic segmentation."""

from typing import Any

import numpy as np
from mmengine.config import Config

from rdnet_mm.data.survey import Survey
from rdnet_mm.tasks.recipe import Pipelines, Recipe, multiple_of_32


def _adapt(cfg: Config, found: Survey, short: int, long: int) -> Pipelines:
    factor = float(np.clip(short, 64, 1024)) / short
    scale = round(long * factor), round(short * factor)
    crop = multiple_of_32(scale[1], 64, 512)
    cfg.model.data_preprocessor.size = (crop, crop)
    stride = (crop * 2 // 3,) * 2
    cfg.model.test_cfg = {'mode': 'slide', 'crop_size': (crop, crop), 'stride': stride}
    pack = {'type': 'PackSegInputs'}
    train = [
        {'type': 'LoadMask'},
        {'type': 'RandomResize', 'scale': scale, 'ratio_range': (0.5, 2.0), 'keep_ratio': True},
        {'type': 'FastRandomCrop', 'crop_size': (crop, crop), 'cat_max_ratio': 0.75},
        {'type': 'RandomFlip', 'prob': 0.5},
        {'type': 'PhotoMetricDistortion'},
        pack,
    ]
    test = [{'type': 'Resize', 'scale': scale, 'keep_ratio': True}, {'type': 'LoadMask'}, pack]
    # The base's TTA pipeline would read the masks as ADE20K's. Without one, `--tta` only flips.
    cfg.tta_pipeline = None
    return train, test, f'crops of {crop}×{crop} from images of about {scale[0]}×{scale[1]}'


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
    try_training=_try_training,
)
