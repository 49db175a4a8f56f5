"""A config for a user's own data: a stock config, our backbone, and settings sized to the data."""

import re
from math import ceil
from pathlib import Path

import numpy as np
from mmengine.config import Config

from rdnet_mm.authoring.inputs import loading_step, take_bands
from rdnet_mm.authoring.optimizer import warm_up
from rdnet_mm.authoring.swap import swap
from rdnet_mm.cfg.read import read_config
from rdnet_mm.cfg.walk import nodes
from rdnet_mm.data.splits import FRESH
from rdnet_mm.data.survey import Survey
from rdnet_mm.tasks.recipe import Inputs, Recipe

MIN_STEPS, MAX_STEPS = 200, 160_000


def config_for(
    found: Survey, recipe: Recipe, inputs: Inputs, root: Path, backbone: str, ignore_exif: bool
) -> tuple[Config, str]:
    """The config for the data in `root`, and a line that describes its input size and schedule."""
    cfg, _ = swap(read_config(recipe.base_config(found)), backbone)
    for node in nodes([cfg.model, cfg.get('data_preprocessor')]):
        if 'num_classes' in node:
            node['num_classes'] = len(found.classes)
    if inputs.stats:
        take_bands(cfg, recipe, inputs.stats)
    load_image = loading_step(inputs, ignore_exif)
    train, test, size, crops = recipe.adapt(cfg, found, inputs)

    test_split = 'test' if 'test' in found.arguments else 'val'
    for loader, split, pipeline, options in (
        (cfg.train_dataloader, 'train', train, recipe.train_options),
        (cfg.val_dataloader, 'val', test, {'test_mode': True}),
        (cfg.test_dataloader, test_split, test, {'test_mode': True}),
    ):
        dataset = {'type': recipe.dataset_type, 'data_root': str(root), **found.arguments[split]}
        dataset.update(metainfo={'classes': found.classes}, pipeline=[load_image, *pipeline])
        loader.dataset = {**dataset, **options}
    cfg.data_root = str(root)
    cfg.test_pipeline = [load_image, *test]  # mmseg's `inference_model` reads this one
    samples = round(found.images['train'] * max(crops, 1))
    return cfg, f'{size}; {_set_schedule(cfg, recipe, samples)}'


def earlier_draw(config: Path) -> str:
    """The drawn split of the config that `new` is replacing, so that no image changes sides."""
    text = config.read_text('utf-8', 'replace') if config.is_file() else ''
    return match[1] if (match := re.search(r"^drawn = '(.*)'$", text, re.MULTILINE)) else FRESH


def _set_schedule(cfg: Config, recipe: Recipe, images: int) -> str:
    """Size the batch and the schedule for epochs of `images` samples, and describe them."""
    # The largest power of two that leaves at least four steps in an epoch.
    total = int(np.clip(2 ** int(np.log2(max(images / 4, 1))), 2, recipe.max_batch))
    steps = ceil(recipe.epochs * images / total / 100) * 100
    steps = int(np.clip(steps, MIN_STEPS, MAX_STEPS))
    cfg.total_batch = total
    cfg.auto_scale_lr = {'enable': False, 'base_batch_size': total}
    cfg.train_dataloader.batch_size = min(cfg.train_dataloader.batch_size, total)
    cfg.auto_loader = {key: cfg.train_dataloader[key] for key in ('batch_size', 'num_workers')}
    cfg.train_dataloader.sampler = {'type': 'InfiniteSampler', 'shuffle': True}
    cfg.optim_wrapper.type = 'AutoAmpOptimWrapper'
    cfg.param_scheduler = [
        warm_up(min(steps // 20, 1500)),
        {'type': 'PolyLR', 'power': 1.0, 'by_epoch': False},
    ]
    cfg.train_cfg = {'type': 'IterBasedTrainLoop', 'max_iters': steps, 'val_interval': steps // 10}
    cfg.log_processor = {**(cfg.get('log_processor') or {}), 'by_epoch': False}
    cfg.default_hooks.logger.log_metric_by_epoch = False
    cfg.default_hooks.checkpoint.update(by_epoch=False, interval=steps // 10, max_keep_ckpts=2)
    cfg.default_hooks.checkpoint.update(save_best=recipe.best_metric, rule='greater')
    return f'{steps:,} steps of {total} images ({steps * total / images:.0f} epochs)'
