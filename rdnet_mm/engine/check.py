"""Checks that come before any weights are fetched or any step is taken."""

from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import mmcv
import torch
from mmengine.config import Config
from mmengine.registry import DATASETS, DefaultScope

from rdnet_mm.cfg.walk import SPLITS, datasets, has_mask_head, is_pretrained, nodes, type_name
from rdnet_mm.compat.noise import quiet
from rdnet_mm.data.expected import EXPECTED
from rdnet_mm.data.formats.coco import COCO_LIMIT
from rdnet_mm.drawing.pictures import Labels, save_sheet
from rdnet_mm.engine.evaluation.loops import same_size_parts
from rdnet_mm.engine.safe_types import upgrade
from rdnet_mm.errors import UserError
from rdnet_mm.tasks import dataset_check as audit
from rdnet_mm.weights.sources import fetch


def check_files(cfg: Config, splits: Sequence[str]) -> None:
    """Require the data of `splits`, and the weights that the config names by path."""
    for split in splits:
        loader = cfg.get(f'{split}_dataloader')
        for dataset in datasets(loader) if loader else ():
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


def distinct_splits(cfg: Config) -> list[str]:
    """The splits that the config has, less 'test' where that is 'val' again."""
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
) -> tuple[dict[str, audit.Findings], list[str]]:
    """What each split holds, and all the problems. Unless `whole`, from a few samples of each."""
    heads = [node for node in nodes(cfg.get('model')) if 'num_classes' in node]
    classes = max((head['num_classes'] or 0 for head in heads), default=0) or None
    if classes == 1 and cfg.get('default_scope') == 'mmseg':
        classes = 2  # one logit tells two classes apart
    ignore_index = heads[0].get('ignore_index', 255) if heads else 255
    findings = {
        split: audit.audit(dataset, classes, ignore_index, f'Reading {split}' if whole else None)
        for split, dataset in built.items()
    }
    problems = [audit.class_mismatch(list(built.values()))]
    problems += [text for split in built for text in _lacks_outlines(cfg, split, built[split])]
    problems += [_too_few_detections(cfg, built[split]) for split in built if split != 'train']
    problems += [problem for found in findings.values() for problem in found.problems]
    return findings, list(dict.fromkeys(filter(None, problems)))


def _lacks_outlines(cfg: Config, split: str, dataset: Any) -> Iterator[str]:
    """Masks cannot be learned from, or scored against, a file that is mostly boxes."""
    asked = [metric.get('metric') or () for metric in nodes(cfg.get(f'{split}_evaluator'))]
    if has_mask_head(cfg) if split == 'train' else any('segm' in kinds for kinds in asked):
        for leaf in audit.leaves(dataset):
            if 2 * getattr(leaf, 'maskless', 0) > getattr(leaf, 'objects', 0):
                fix = (
                    'Use a config with no mask head, as `rdnet-mm new` writes for such data.'
                    if split == 'train'
                    else f'To score the boxes, pass `--cfg-options {split}_evaluator.metric=bbox`.'
                )
                yield (
                    f'{leaf.maskless:,} of the {leaf.objects:,} objects in {leaf.ann_file} have a '
                    f'box but no outline, and this config needs masks. {fix}'
                )


def _too_few_detections(cfg: Config, dataset: Any) -> str | None:
    """Detectors come with limits that suit COCO, and would drop objects that they had found."""
    most = max(getattr(leaf, 'most_objects', 0) for leaf in audit.leaves(dataset))
    if most <= COCO_LIMIT:
        return None
    model = cfg.model.get('module') or cfg.model  # under --tta, the detector is inside
    # No setting gets more objects out of a DETR than it has queries.
    needed = min([most, *(node['num_queries'] for node in nodes(model) if node.get('num_queries'))])
    low = list(_limits_below(needed, model.get('test_cfg'), 'model.test_cfg'))
    low = low or list(_limits_below(needed, cfg.get('tta_model'), 'tta_model'))
    if not low:
        return None
    raised = ' '.join(f'{name}={2 * most if needed == most else needed}' for name in low)
    return (
        f'An image has {most:,} objects, more than the model may keep, so objects that it finds '
        f'would count as missed. Raise the limit in the config, or pass `--cfg-options {raised}`.'
    )


def _limits_below(count: int, settings: Any, name: str) -> Iterator[str]:
    """The dotted names of the limits on an image's detections that are below `count`."""
    for key, value in settings.items() if isinstance(settings, Mapping) else ():
        if key in ('max_per_img', 'max_per_image') and 0 < value < count:
            yield f'{name}.{key}'
        yield from _limits_below(count, value, f'{name}.{key}')


def check_data(cfg: Config, built: Mapping[str, Any]) -> None:
    _, problems = inspect_data(cfg, built, whole=False)
    if problems:
        raise UserError('\n'.join([*problems[:3], '`rdnet-mm check CONFIG` lists every problem.']))


def draw_samples(dataset: Any, path: Path, count: int = 6) -> None:
    """Save a few images above their labels, as the data set reads them."""
    samples = [audit.load(dataset, index) for index in audit.spread(len(dataset), count)]
    rows = {'image': [Labels()] * len(samples), 'labels': list(map(audit.labels_of, samples))}
    images = [mmcv.bgr2rgb(sample['img']) for sample in samples]
    save_sheet(path, images, rows, dataset.metainfo['classes'])


#: Metrics that can score part of a data set, and that keep nothing from having done so.
_REHEARSABLE = (
    *('Accuracy', 'SingleLabelMetric', 'ClassReport', 'DiversityMetric'),
    *('IoUMetric', 'SegLossMetric', 'CocoFileMetric'),
)


@torch.no_grad()
def rehearse_validation(runner: Any, best_by: Sequence[str]) -> None:
    """Validate on one batch, so that a mistake shows now. `best_by` must be among the results."""
    loader, metrics = runner.val_dataloader, runner.val_evaluator.metrics
    tried = [metric for metric in metrics if type(metric).__name__ in _REHEARSABLE]
    names: list[str] = []
    runner.model.eval()
    try:
        with quiet():
            indices = range(min(loader.batch_size or 1, len(loader.dataset)))
            batch = loader.collate_fn([loader.dataset[i] for i in indices])
            samples = [s for part in same_size_parts(batch) for s in runner.model.val_step(part)]
            for metric in tried:
                metric.process(
                    batch, [sample.to_dict() for sample in samples if sample.keys() != ['loss']]
                )
                scores = metric.compute_metrics(metric.results)
                names += [f'{metric.prefix}/{n}' if metric.prefix else n for n in scores]
                metric.results.clear()
    except (AssertionError, AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        reason = error if isinstance(error, UserError) else f'{type(error).__name__}: {error}'
        raise UserError(
            f'A trial of validation failed, so training has not begun: {reason}'
        ) from error
    if len(tried) == len(metrics) and (unknown := sorted(set(best_by) - {'auto', *names})):
        raise UserError(f'save_best={unknown[0]!r} is none of the metrics: {", ".join(names)}.')
