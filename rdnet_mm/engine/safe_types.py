"""Put our part in place of each stock one that can be silently wrong, in any config.

Each takes the stock part's arguments and, on clean input, gives its results.
"""

from collections.abc import Mapping
from typing import Any

from mmengine.config import Config

from rdnet_mm.cfg.read import name_toolbox
from rdnet_mm.cfg.walk import SPLITS, datasets, nodes, type_name
from rdnet_mm.engine.evaluation.loops import UnpaddedTestLoop, UnpaddedValLoop, stack_or_list

_MODEL_PARTS = {
    'SingleRoIExtractor': 'mmdet.Float32RoIExtractor',
    'SegTTAModel': 'mmseg.AveragedSegTTA',
}


def upgrade(cfg: Config) -> None:
    """Edit `cfg`. Doing so twice changes nothing more."""
    name_toolbox(cfg)
    for node in nodes(cfg.get('model')):
        if type_name(node) in _MODEL_PARTS:
            node['type'] = _MODEL_PARTS[type_name(node)]
    if hooks := cfg.get('custom_hooks'):  # this one would end the run at a step that we skip
        cfg.custom_hooks = [
            hook
            for hook in hooks
            if not isinstance(hook, Mapping) or type_name(hook) != 'CheckInvalidLossHook'
        ]
    for split in SPLITS:
        if isinstance(loader := cfg.get(f'{split}_dataloader'), Mapping):
            _upgrade_data(loader)
            if split != 'train':
                _upgrade_scoring(cfg, split)


def _upgrade_data(loader: Mapping[str, Any]) -> None:
    for dataset in datasets(loader):
        if type_name(dataset) == 'CocoDataset' and _is_local(dataset):
            dataset['type'] = 'mmdet.CocoFileDataset'
    for node in nodes(loader['dataset']):
        if type_name(node) == 'ConcatDataset' and 'CocoFileDataset' in _types({'dataset': node}):
            # Labels go by name, so each file is free to have its own ids.
            ignored = node.get('ignore_keys') or []
            ignored = [ignored] if isinstance(ignored, str) else ignored
            node['ignore_keys'] = list(dict.fromkeys([*ignored, 'category_ids']))


def _upgrade_scoring(cfg: Config, split: str) -> None:
    loader, loop = cfg[f'{split}_dataloader'], cfg.get(f'{split}_cfg')
    if isinstance(loop, Mapping) and type_name(loop) in ('', 'ValLoop', 'TestLoop'):
        ours = UnpaddedValLoop if split == 'val' else UnpaddedTestLoop
        cfg[f'{split}_cfg'] = {**loop, 'type': ours.__name__}
        collate = loader.get('collate_fn')
        if isinstance(collate, Mapping) and type_name(collate) == 'default_collate':
            loader['collate_fn'] = {'type': stack_or_list.__name__}
    if not (evaluator := cfg.get(f'{split}_evaluator')):
        return
    metrics = evaluator if isinstance(evaluator, list | tuple) else [evaluator]
    if _types(loader) == {'CocoFileDataset'}:
        for metric in metrics:
            if type_name(metric) == 'CocoMetric':
                metric['type'] = 'mmdet.CocoFileMetric'
    if report := _report({type_name(metric): metric for metric in metrics}):
        cfg[f'{split}_evaluator'] = [*metrics, report]


def _types(loader: Mapping[str, Any]) -> set[str]:
    return set(map(type_name, datasets(loader)))


def _is_local(node: Any) -> bool:
    return (
        not node.get('backend_args')
        and '://' not in f'{node.get("data_root")}{node.get("ann_file")}'
    )


def _report(metrics: dict[str, Any]) -> dict[str, Any] | None:
    """The metric that adds the loss, and the results by class where the toolbox gives none."""
    if 'Accuracy' in metrics and 'ClassReport' not in metrics:
        return {'type': 'mmpretrain.ClassReport'}
    iou = metrics.get('IoUMetric')
    if iou and not iou.get('format_only') and 'SegLossMetric' not in metrics:
        return {'type': 'mmseg.SegLossMetric', 'ignore_index': iou.get('ignore_index', 255)}
    return None
