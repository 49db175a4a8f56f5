"""Choose the images that `test` scores, and say which they are."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from mmengine.config import Config

from rdnet_mm.cfg.walk import SPLITS, datasets, nodes, split_datasets, type_name
from rdnet_mm.data.splits import split_in
from rdnet_mm.errors import UserError
from rdnet_mm.tasks.dataset_check import leaves

#: The arguments of a data set that do not say which files it reads.
_HOW_TO_READ = ('pipeline', 'test_mode', 'filter_cfg', '_scope_')


def set_split(cfg: Config, split: str) -> None:
    """Make the test loop score 'val', 'test', or 'all' of the config's images."""
    if split == 'val':
        if not cfg.get('val_dataloader'):
            raise UserError('--split val needs a `val_dataloader` in the config.')
        for part in 'dataloader', 'evaluator':
            cfg[f'test_{part}'] = deepcopy(cfg[f'val_{part}'])
        cfg.test_cfg = cfg.get('test_cfg') or {}
    elif split == 'all':
        _use_all(cfg)
    elif _tests_on_validation(cfg):
        for dataset in datasets(cfg.test_dataloader):
            if _finds_splits(dataset):
                dataset['split'] = 'test'
            elif split_in(f'{dataset.get("ann_file") or dataset.get("data_prefix")}') != 'test':
                raise UserError(
                    'This config has no test split: its `test_dataloader` reads the validation '
                    'images. Point that at the test images, or leave out `--split test`.'
                )


def _use_all(cfg: Config) -> None:
    pipeline, parts = datasets(cfg.test_dataloader)[0]['pipeline'], []
    for split in SPLITS:
        for dataset in _files(cfg, split):
            if _finds_splits(dataset):
                dataset['split'] = 'all'
            elif type_name(dataset) == 'CocoFileDataset':
                dataset.pop('split', None)
            if dataset not in parts:
                parts.append(dataset)
    parts = [{**part, 'pipeline': deepcopy(pipeline), 'test_mode': True} for part in parts]
    if len(parts) > 1:
        for metric in nodes(cfg.test_evaluator):
            if metric.get('ann_file') and type_name(metric) not in ('CocoMetric', 'CocoFileMetric'):
                raise UserError(f'{type_name(metric)} scores one file, so --split all cannot.')
    joined = {'type': 'mmengine.ConcatDataset', 'datasets': parts}
    cfg.test_dataloader.dataset = joined if len(parts) > 1 else parts[0]


def _finds_splits(dataset: Mapping[str, Any]) -> bool:
    return type_name(dataset) in ('MaskFolderDataset', 'ClassFolderDataset', 'ObjectFolderDataset')


def _files(cfg: Config, split: str) -> list[dict[str, Any]]:
    return [
        {key: value for key, value in dataset.items() if key not in _HOW_TO_READ}
        for dataset in split_datasets(cfg, split)
    ]


def _tests_on_validation(cfg: Config) -> bool:
    return _files(cfg, 'test') == _files(cfg, 'val')


def describe(cfg: Config, dataset: Any, split: str | None) -> str:
    """How many images the built test set has, and where they are from."""
    origins = [getattr(leaf, 'origin', None) or _place(leaf) for leaf in leaves(dataset)]
    role = '' if split == 'all' else 'validation ' if _tests_on_validation(cfg) else 'test '
    return f'{len(dataset):,} {role}images ({" and ".join(origins)})'


def _place(dataset: Any) -> str:
    folders = getattr(dataset, 'data_prefix', None) or {}
    places = getattr(dataset, 'ann_file', None), *folders.values(), type(dataset).__name__
    return str(next(filter(None, places)))
