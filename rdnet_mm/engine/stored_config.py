"""The part of a config that prediction needs, as a checkpoint or an exported file holds it."""

import logging
from collections.abc import Mapping
from typing import Any

from mmengine.config import Config

from rdnet_mm.cfg.parse import parse_settings
from rdnet_mm.cfg.text import render
from rdnet_mm.cfg.vetting import vetted, without_sources
from rdnet_mm.cfg.walk import datasets, plain, type_name
from rdnet_mm.compat.packages import TOOLBOXES
from rdnet_mm.compat.registered_types import NeedsConfig
from rdnet_mm.engine.checkpoints import load
from rdnet_mm.engine.checkpoints.class_order import dataset_meta
from rdnet_mm.engine.network import test_steps
from rdnet_mm.errors import UserError, some

logger = logging.getLogger('rdnet_mm')

_KEPT = 'default_scope', 'custom_imports', 'model', 'data_preprocessor'
_LOADERS = 'test_dataloader', 'val_dataloader', 'train_dataloader'
_ORDER_IN_DOUBT = (
    "mmdet's own CocoDataset numbered its classes in the order of the COCO file, which may not be "
    'the order of the names that it holds'
)


def stored_config(source: str) -> Config:
    """The config in a checkpoint or in exported weights. It names no data and no other weights."""
    checkpoint = load.read(source)
    meta = checkpoint.get('meta', {})
    if not isinstance(meta.get('cfg'), str):
        raise NeedsConfig(source, 'the file holds none')
    try:
        whole = parse_settings(meta['cfg'], (*_KEPT, *_LOADERS))
        if 'category_ids' not in dataset_meta(checkpoint) and _has_own_coco_classes(whole):
            raise NeedsConfig(source, _ORDER_IN_DOUBT)
        settings = _essentials(whole)
        modules = settings.pop('custom_imports', {}).get('imports', ())
        cfg = vetted({**settings, 'training_shape': meta.get('training_shape')}, source)
    except UserError:
        raise
    except Exception as error:  # a setting may have any shape
        raise NeedsConfig(
            source, f'the one that it holds cannot be read ({error!r:.200})'
        ) from error
    if modules:
        logger.warning(
            f'{source} was trained with {some(modules)}, which is not imported. If that code '
            'replaces a registered part of the model or of its test pipeline, give the config too.'
        )
    return cfg


def config_to_store(cfg: Config, name: str) -> str:
    """The text for `stored_config`, or `NeedsConfig` if a file called `name` could not use it."""
    settings = without_sources(_essentials(plain({key: cfg[key] for key in cfg})))
    vetted(settings, name)
    try:
        return render(settings)
    except TypeError as error:
        raise NeedsConfig(name, str(error)) from error


def _essentials(whole: Mapping[str, Any]) -> dict[str, Any]:
    settings = {key: whole[key] for key in _KEPT if whole.get(key)}
    settings.setdefault('default_scope', whole['model']['type'].partition('.')[0])
    if modules := _own_modules(settings.pop('custom_imports', {}).get('imports') or ()):
        settings['custom_imports'] = {'imports': modules}
    loaders = {key: whole[key] for key in _LOADERS if whole.get(key)}
    loader = loaders.get('test_dataloader') or loaders.get('val_dataloader')
    if loader and settings['default_scope'] in TOOLBOXES:
        steps = test_steps(Config({**settings, **loaders, 'test_dataloader': loader}))
        settings['test_dataloader'] = {'dataset': {'pipeline': plain(steps)}}
    return settings


def _has_own_coco_classes(whole: Mapping[str, Any]) -> bool:
    """Whether the user named several classes for a `CocoDataset`, in an order of their own."""
    loader = whole.get('train_dataloader')
    coco = [d for d in datasets(loader) if type_name(d) == 'CocoDataset'] if loader else []
    names = [(dataset.get('metainfo') or {}).get('classes') for dataset in coco]
    return any(isinstance(listed, list | tuple) and len(listed) > 1 for listed in names)


def _own_modules(imports: Any) -> list[str]:
    names = [imports] if isinstance(imports, str) else map(str, imports)
    return [name for name in names if name.partition('.')[0] not in ('rdnet_mm', *TOOLBOXES)]
