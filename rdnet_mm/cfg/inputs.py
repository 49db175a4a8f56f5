"""List the files and folders that a config reads, so that no output overwrites one."""

import ast
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mmengine.config import Config

from rdnet_mm.cfg.walk import SPLITS, nodes, split_datasets, type_name
from rdnet_mm.errors import UserError
from rdnet_mm.weights.sources import fetch


def config_inputs(cfg: Config, *checkpoints: str | None) -> Iterator[Path]:
    """The config's file and its bases, the data of all its splits, and its weights.

    Args:
        checkpoints: More weights, as the command line names them.
    """
    if cfg.filename:
        yield from _python_config_files(Path(cfg.filename))
    # `cfg.text` joins a config and its bases, each under a line that holds its path.
    lines = filter(os.path.isfile, (cfg.text or '').splitlines())  # takes a line of any length
    yield from filter(Path.is_absolute, map(Path, lines))

    pretrained = [node.get('checkpoint') for node in nodes(cfg.get('model'))]
    for source in (*checkpoints, cfg.get('load_from'), *pretrained):
        if isinstance(source, str | Path) and '://' not in str(source):
            with suppress(UserError):  # a missing file is reported when it is loaded
                yield fetch(source)

    for split in SPLITS:
        metrics = nodes(cfg.get(f'{split}_evaluator'))
        yield from (Path(metric['ann_file']) for metric in metrics if metric.get('ann_file'))
    for dataset in split_datasets(cfg, *SPLITS):
        yield from _dataset_paths(dataset)


def searched_folders(cfg: Config) -> Iterator[Path]:
    """The folders that data sets with no annotation file scan for images."""
    for dataset in split_datasets(cfg, *SPLITS):
        if not dataset.get('ann_file'):
            root = Path(dataset.get('data_root') or '').expanduser()
            # Other classes, such as CIFAR, read only files of their own from the root.
            searches_root = type_name(dataset).endswith(('FolderDataset', 'CustomDataset'))
            folders = filter(Path.is_dir, _dataset_paths(dataset))
            yield from (folder for folder in folders if searches_root or folder != root)


def _python_config_files(path: Path) -> Iterator[Path]:
    """`path`, and the files that a pure-Python config imports from by relative names."""
    yield path
    if path.suffix == '.py' and path.is_file():
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.level and node.module:
                base = path.parent.joinpath(*['..'] * (node.level - 1), *node.module.split('.'))
                yield from _python_config_files(base.with_suffix('.py'))


def _dataset_paths(dataset: Mapping[str, Any]) -> Iterator[Path]:
    """Any string argument that names an existing path, since each class has its own arguments."""
    root = Path(dataset.get('data_root') or '').expanduser()
    skipped = ('type', '_scope_', 'data_root', 'metainfo', 'pipeline')
    arguments = {key: value for key, value in dataset.items() if key not in skipped}
    texts = [v for node in nodes(arguments) for v in node.values() if v and isinstance(v, str)]
    named = [root / text for text in texts if os.path.exists(root / text)]  # noqa: PTH110
    yield from named
    finds_own_files = type_name(dataset).endswith('FolderDataset')
    if dataset.get('data_root') and (finds_own_files or not any(map(Path.is_dir, named))):
        yield root
