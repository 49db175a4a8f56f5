"""Look through the nested dicts of a config."""

import os
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np
from mmengine.config import Config
from mmengine.utils import get_object_from_string

SPLITS = ('train', 'val', 'test')


def nodes(value: Any) -> Iterator[MutableMapping[str, Any]]:
    """Every dict in `value`, outermost first."""
    if isinstance(value, MutableMapping):
        yield value
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from nodes(item)


def type_name(node: Mapping[str, Any]) -> str:
    """A node's `type` without its scope. Pure-Python configs give it as a class."""
    kind = node.get('type', '')
    return getattr(kind, '__name__', str(kind)).rpartition('.')[2]


def is_pretrained(node: Mapping[str, Any]) -> bool:
    """Whether an `init_cfg` entry loads weights. Pure-Python configs give the class's name."""
    return type_name(node) in ('Pretrained', 'PretrainedInit')


def drop_pretrained(settings: MutableMapping[str, Any]) -> bool:
    """Remove the `Pretrained` entries of `settings['init_cfg']`, and say if there were any.

    Args:
        settings: A config node, or `vars(module)` for a module that is already built.
    """
    init_cfg = settings.get('init_cfg') or []
    entries = init_cfg if isinstance(init_cfg, list) else [init_cfg]
    others = [entry for entry in entries if not is_pretrained(entry)]
    if found := len(others) < len(entries):
        settings['init_cfg'] = others or None
    return found


def datasets(dataloader: Mapping[str, Any]) -> list[MutableMapping[str, Any]]:
    """A data loader's data sets, with wrappers such as RepeatDataset and ConcatDataset removed."""

    def unwrap(dataset: MutableMapping[str, Any]) -> list[MutableMapping[str, Any]]:
        inner = [dataset['dataset']] if 'dataset' in dataset else dataset.get('datasets')
        return [leaf for part in inner for leaf in unwrap(part)] if inner else [dataset]

    return unwrap(dataloader['dataset'])


def split_datasets(cfg: Config, *splits: str) -> list[MutableMapping[str, Any]]:
    """The `datasets` of those of `splits` that the config has."""
    loaders = filter(None, (cfg.get(f'{split}_dataloader') for split in splits))
    return [dataset for loader in loaders for dataset in datasets(loader)]


def coco_datasets(cfg: Config, splits: Sequence[str]) -> Iterator[tuple[Mapping[str, Any], Path]]:
    """The data sets of `splits` that read a COCO file, each with that file."""
    for dataset in split_datasets(cfg, *splits):
        if type_name(dataset) in ('CocoDataset', 'CocoFileDataset'):
            yield dataset, Path(dataset.get('data_root') or '', dataset.get('ann_file') or '')


def has_mask_head(cfg: Config) -> bool:
    return any(node.get('mask_head') for node in nodes(cfg.get('model')))


def plain(value: Any) -> Any:
    """`value` with built-in containers and scalars in place of ConfigDicts, NumPy and paths.

    The `type` of a pure-Python config becomes its dotted name, which the registries also take.
    """
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        items = {plain(key): plain(item) for key, item in value.items()}
        if isinstance(kind := items.get('type'), type | FunctionType):
            name = f'{kind.__module__}.{kind.__qualname__}'
            items['type'] = name if get_object_from_string(name) is kind else kind
        return items
    if isinstance(value, list | tuple | range):
        return (tuple if isinstance(value, tuple) else list)(map(plain, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value
