"""Checks that come before any model is built or any weights are fetched."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config

from rdnet_mm.data.expected import EXPECTED
from rdnet_mm.engine.configs import datasets, nodes, type_name
from rdnet_mm.errors import UserError
from rdnet_mm.weights.sources import fetch


def check_files(cfg: Config, splits: Sequence[str]) -> None:
    """Require the data of `splits`, and the weights that the config names by path."""
    for split in splits:
        loader = cfg.get(f'{split}_dataloader')
        for dataset in datasets(loader) if loader else ():
            _check_dataset(dataset, split)
    sources = [cfg.get('load_from')]
    if not (cfg.get('load_from') or cfg.get('resume')):
        sources = [n.get('checkpoint') for n in nodes(cfg.model) if type_name(n) == 'Pretrained']
    for source in sources:
        if source and '://' not in source:
            fetch(source)


def _check_dataset(dataset: Mapping[str, Any], split: str) -> None:
    root = str(dataset.get('data_root') or '')
    if dataset.get('backend_args') or '://' in root:
        return
    for path in _paths(dataset, Path(root).expanduser()):
        if not path.exists():
            _missing(dataset, f'The {split} data is missing: there is no {path}.')
        if path.is_dir() and not any(path.iterdir()):
            _missing(dataset, f'The {split} data is missing: {path} is empty.')
    classes = Path(root, dataset.get('split', ''))
    listed = dataset.get('ann_file') or Path(root, 'meta', f'{classes.name}.txt').exists()
    if type_name(dataset) == 'ImageNet' and 'split' in dataset and not listed:
        found = sum(entry.is_dir() for entry in classes.iterdir())
        if found != 1000 and not (dataset.get('classes') or dataset.get('metainfo')):
            _missing(dataset, f'{classes} holds {found} class folders, and ImageNet has 1,000.')


def _paths(dataset: Mapping[str, Any], root: Path) -> Iterator[Path]:
    prefix = dataset.get('data_prefix') or {}
    if type_name(dataset) == 'ImageNet' and not prefix:
        prefix = dataset.get('split', '')
    elif 'split' in dataset:  # such a data set finds or downloads its own files
        return
    parts = [
        dataset.get('ann_file'),
        *(prefix.values() if isinstance(prefix, Mapping) else [prefix]),
    ]
    yield from (root / part for part in parts if part and isinstance(part, str))


def _missing(dataset: Mapping[str, Any], problem: str) -> None:
    lines = [problem]
    if layout := EXPECTED.get(type_name(dataset)):
        root = str(dataset.get('data_root') or '.').rstrip('/')
        lines += ['The data set is laid out like this:', layout.format(root=root)]
    raise UserError('\n'.join([*lines, 'If it is somewhere else, pass `--data-root DIR`.']))
