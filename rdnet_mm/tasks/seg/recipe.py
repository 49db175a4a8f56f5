"""The configs that `new` and `swap` write for semantic segmentation."""

from typing import Any

import numpy as np
from mmengine.config import Config

from rdnet_mm.data.survey import Survey
from rdnet_mm.tasks.recipe import Choices, Inputs, Pipelines, Recipe, class_weights, multiple_of_32

_LONGEST_SHORT_SIDE = 1024
#: The head's width for fewer than so many samples in an epoch. More get the published model.
_NARROW_HEADS = {100: 64, 400: 128, 1600: 256}
#: On such small data, a run of fewer epochs ends before regularisation can pay off.
_FEW_EPOCHS = 50


def _adapt(cfg: Config, found: Survey, inputs: Inputs) -> Pipelines:
    short, long = inputs.short, inputs.long
    fitted = max(min(short, _LONGEST_SHORT_SIDE), inputs.size or 64)
    factor = 1 if inputs.native else fitted / short
    scale = round(long * factor), round(short * factor)
    side = inputs.size or multiple_of_32(scale[1], 64, 512)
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


def _fit_training(cfg: Config, found: Survey, choices: Choices, samples: int) -> list[str]:
    heads = cfg.model.decode_head, cfg.model.auxiliary_head
    narrow = next((width for most, width in _NARROW_HEADS.items() if samples < most), None)
    loss = choices.loss or ('ce+dice' if narrow else 'ce')
    weighted = choices.class_weights == 'auto' if choices.class_weights else bool(narrow)
    for head in heads:
        if narrow:  # but with a channel for each class, or the logits could not all vary freely
            width = max(narrow, multiple_of_32(len(found.classes) + 31, 32, 512))
            head.update(channels=width, init_cfg={'type': 'ShortRunInit'})
        entropy = head.loss_decode
        if weighted:
            entropy.class_weight = class_weights(found.counts)
        if loss == 'ce+dice':
            dice = {'type': 'SoftDiceLoss', 'loss_weight': entropy.loss_weight}
            head.loss_decode = [entropy, dice]
    phrases = [f'a head of {heads[0].channels} channels', f'loss {loss}']
    if weighted:
        phrases.append('class weights')
    if narrow and choices.epochs and choices.epochs < _FEW_EPOCHS:
        _regularise_less(cfg)
        phrases.append('light augmentation')
    return phrases


def _regularise_less(cfg: Config) -> None:
    if 'drop_path_rate' in cfg.model.backbone:
        cfg.model.backbone.drop_path_rate = 0.0
    dataset = cfg.train_dataloader.dataset
    dataset.pipeline = [step for step in dataset.pipeline if step.type != 'PhotoMetricDistortion']
    for step in dataset.pipeline:
        if step.type == 'RandomResize':
            step.ratio_range = 0.75, 1.5


def _try_training(model: Any, batch: dict[str, Any]) -> None:
    """Compute the loss, since only training runs the auxiliary heads."""
    preprocessor = model.data_preprocessor
    preprocessor.size, preprocessor.size_divisor = tuple(batch['inputs'][0].shape[1:]), None
    model(**preprocessor(batch, training=True), mode='loss')


RECIPE = Recipe(
    base_config=lambda _: 'mmseg::upernet/upernet_r50_4xb4-160k_ade20k-512x512.py',
    adapt=_adapt,
    fit_training=_fit_training,
    dataset_type='MaskFolderDataset',
    epochs=100,
    max_batch=16,
    short_run_lrs=(6e-4, 3e-3),
    best_metric='mIoU',
    trial_size=128,
    largest_fit=(np.inf, _LONGEST_SHORT_SIDE),
    try_training=_try_training,
)
