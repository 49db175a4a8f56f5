"""A config for a user's own data: a stock config, our backbone, and settings sized to the data."""

import re
from pathlib import Path

from mmengine.config import Config

from rdnet_mm.authoring.inputs import loading_step, take_bands
from rdnet_mm.authoring.schedule import set_schedule
from rdnet_mm.authoring.swap import swap
from rdnet_mm.cfg.read import read_config
from rdnet_mm.cfg.walk import nodes
from rdnet_mm.compat.packages import require_extra
from rdnet_mm.data.splits import FRESH
from rdnet_mm.data.survey import Survey
from rdnet_mm.tasks.recipe import Choices, Inputs, Recipe


def config_for(
    found: Survey,
    recipe: Recipe,
    inputs: Inputs,
    root: Path,
    backbone: str,
    ignore_exif: bool,
    choices: Choices,
) -> tuple[Config, str]:
    """The config for the data in `root`, and a line that describes its recipe."""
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
    training = recipe.fit_training(cfg, found, choices, samples)
    schedule = set_schedule(cfg, recipe, choices, samples)
    if choices.tensorboard:
        require_extra('tensorboard', 'tensorboard')
        cfg.visualizer.vis_backends.append({'type': 'TensorboardVisBackend'})
        cfg.log_processor.log_with_hierarchy = True  # or both losses would be called `loss`
    return cfg, '; '.join([size, *training, schedule])


def earlier_draw(config: Path) -> str:
    """The drawn split of the config that `new` is replacing, so that no image changes sides."""
    text = config.read_text('utf-8', 'replace') if config.is_file() else ''
    return match[1] if (match := re.search(r"^drawn = '(.*)'$", text, re.MULTILINE)) else FRESH
