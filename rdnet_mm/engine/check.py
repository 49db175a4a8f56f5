"""Check a config's files, data and validation before training starts, and draw samples."""

from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.registry import DATASETS, METRICS, DefaultScope
from mmengine.runner import Runner

from rdnet_mm.cfg.walk import SPLITS, is_pretrained, nodes, split_datasets, type_name
from rdnet_mm.compat.noise import quiet
from rdnet_mm.data.bands import displayable
from rdnet_mm.data.expected import EXPECTED
from rdnet_mm.data.images import read_image
from rdnet_mm.data.labels import Labels
from rdnet_mm.drawing.pictures import save_sheet
from rdnet_mm.engine.build import class_count
from rdnet_mm.engine.evaluation.loops import for_metrics, predict_batch
from rdnet_mm.engine.safe_types import upgrade
from rdnet_mm.errors import UserError
from rdnet_mm.tasks import all_tasks, dataset_check, find_task, task_of
from rdnet_mm.tasks.raw_samples import RawLoader, labels_of
from rdnet_mm.weights.sources import fetch


def check_files(cfg: Config, splits: Sequence[str]) -> None:
    """Raise an error if the data of `splits`, or a local weights file, is missing."""
    for split in splits:
        for dataset in split_datasets(cfg, split):
            _check_dataset(dataset, split)
    sources = [cfg.get('load_from')]
    if not (cfg.get('load_from') or cfg.get('resume')):
        sources = [n.get('checkpoint') for n in nodes(cfg.model) if is_pretrained(n)]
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
    elif type_name(dataset).endswith('FolderDataset'):
        yield root
    elif 'split' in dataset and 'ann_file' not in dataset:  # it finds or downloads its own files
        return
    folders = prefix.values() if isinstance(prefix, Mapping) else [prefix]
    parts = dataset.get('ann_file'), *folders
    yield from (root / part for part in parts if part and isinstance(part, str))


def _missing(dataset: Mapping[str, Any], problem: str) -> None:
    lines = [problem]
    if layout := EXPECTED.get(type_name(dataset)):
        root = str(dataset.get('data_root') or '.').rstrip('/')
        lines += ['The data set is laid out like this:', layout.format(root=root)]
    raise UserError('\n'.join([*lines, 'If it is somewhere else, pass `--data-root DIR`.']))


def distinct_splits(cfg: Config) -> list[str]:
    """The config's splits, without 'test' if that is the same data set as 'val'."""
    found = {split: cfg.get(f'{split}_dataloader') for split in SPLITS}
    if found['test'] and found['val'] and found['test'].dataset == found['val'].dataset:
        del found['test']
    return [split for split, loader in found.items() if loader]


def build_datasets(cfg: Config, splits: Sequence[str]) -> dict[str, Any]:
    """The data sets of `splits`, as the runner would build them."""
    cfg = deepcopy(cfg)
    cfg.model, cfg.load_from = {}, None  # their weights are not needed
    check_files(cfg, splits)
    upgrade(cfg)
    with DefaultScope.overwrite_default_scope(cfg.get('default_scope')):
        return {split: DATASETS.build(cfg[f'{split}_dataloader'].dataset) for split in splits}


def inspect_data(
    cfg: Config, built: Mapping[str, Any], whole: bool
) -> tuple[dict[str, dataset_check.Findings], list[str]]:
    """Each split's label counts, and all problems. Reads only a few samples unless `whole`."""
    classes = class_count(cfg, default=0)
    if classes and (task := find_task(cfg)):
        classes = max(classes, task.min_classes)
    heads = [node for node in nodes(cfg.get('model')) if 'num_classes' in node]
    ignore_index = heads[0].get('ignore_index', 255) if heads else 255
    findings, problems = {}, [dataset_check.class_mismatch(list(built.values()))]
    for split, dataset in built.items():
        title = f'Reading {split}' if whole else None
        findings[split] = dataset_check.audit(dataset, classes, ignore_index, title)
        for task in all_tasks():
            problems += task.data_problems(cfg, split, dataset)
    problems += [problem for found in findings.values() for problem in found.problems]
    return findings, list(dict.fromkeys(filter(None, problems)))


def check_data(cfg: Config, built: Mapping[str, Any]) -> None:
    _, problems = inspect_data(cfg, built, whole=False)
    if problems:
        raise UserError('\n'.join([*problems[:3], '`rdnet-mm check CONFIG` lists every problem.']))


def draw_samples(dataset: Any, path: Path, count: int = 6) -> None:
    """Save a few images, or training crops of large ones, above their labels."""
    load, indices = RawLoader(dataset, cropped=True), dataset_check.spread(len(dataset), count)
    samples = [load(dataset.get_data_info(i)) for i in indices]
    labels = list(map(labels_of, samples))
    rows = {'image': [Labels()] * len(samples), 'labels': labels}
    images = [displayable(sample['img']) for sample in samples]
    save_sheet(path, images, rows, dataset.metainfo['classes'])


@torch.no_grad()
def draw_validation(runner: Runner, path: Path, count: int = 6) -> None:
    """Save some validation images above their ground truth and the model's prediction."""
    task, loader = task_of(runner.cfg), runner.val_dataloader
    runner.model.eval()
    dataset: Any = loader.dataset
    stride = max(len(dataset) // count, 1)  # spread out, since files are often sorted
    batches = (loader.collate_fn([dataset[i]]) for i in range(0, len(dataset), stride)[:count])
    samples = [sample for batch in batches for sample in predict_batch(runner, batch)]
    rows = {
        'image': [Labels()] * len(samples),
        'truth': list(map(task.truth, samples)),
        'prediction': [task.prediction(sample, 0.5, 1) for sample in samples],
    }
    images = [displayable(read_image(Path(sample.img_path))) for sample in samples]
    save_sheet(path, images, rows, dataset.metainfo['classes'])


@torch.no_grad()
def try_validation(runner: Runner, best_by: Sequence[str]) -> None:
    """Validate on one batch before training, so that a mistake shows now and not after an epoch.

    Args:
        best_by: The `save_best` metrics, which must be among the results.
    """
    loader, metrics = runner.val_dataloader, runner.val_evaluator.metrics
    # Only these exact classes are safe to try: a subclass may keep state or write files.
    types = [name for task in all_tasks() for name in task.trial_metrics]
    safe = {child.module_dict.get(name) for child in METRICS.children.values() for name in types}
    tried = [metric for metric in metrics if type(metric) in safe]
    names: list[str] = []
    runner.model.eval()
    try:
        with quiet():
            indices = range(min(loader.batch_size or 1, len(loader.dataset)))
            batch = loader.collate_fn([loader.dataset[i] for i in indices])
            samples = for_metrics(runner, predict_batch(runner, batch), tried)
            for metric in tried:
                metric.process(batch, [s.to_dict() for s in samples if s.keys() != ['loss']])
                scores = metric.compute_metrics(metric.results)
                names += [f'{metric.prefix}/{n}' if metric.prefix else n for n in scores]
                metric.results.clear()
    except (AssertionError, AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        reason = error if isinstance(error, UserError) else f'{type(error).__name__}: {error}'
        message = f'A trial of validation failed, so training has not begun: {reason}'
        raise UserError(message) from error
    if len(tried) == len(metrics) and (unknown := sorted(set(best_by) - {'auto', *names})):
        raise UserError(f'save_best={unknown[0]!r} is none of the metrics: {", ".join(names)}.')
