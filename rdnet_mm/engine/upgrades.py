"""Put our part in place of each stock one that can be silently wrong, in any config.

Each takes the stock part's arguments and, on clean input, gives its results.
"""

from collections.abc import Mapping
from typing import Any

from mmengine.config import Config

from rdnet_mm.engine.configs import SPLITS, datasets, nodes, type_name


def upgrade(cfg: Config) -> None:
    """Edit `cfg`. Doing so twice changes nothing more."""
    for node in nodes(cfg.get('model')):
        if type_name(node) == 'SingleRoIExtractor':
            node['type'] = 'mmdet.Float32RoIExtractor'
    if hooks := cfg.get('custom_hooks'):  # this one would end the run at a step that we skip
        cfg.custom_hooks = [
            hook
            for hook in hooks
            if not isinstance(hook, Mapping) or type_name(hook) != 'CheckInvalidLossHook'
        ]
    for split in SPLITS:
        loader = cfg.get(f'{split}_dataloader')
        members = datasets(loader) if loader else []
        for dataset in members:
            if type_name(dataset) == 'CocoDataset' and _is_local(dataset):
                dataset['type'] = 'mmdet.CocoFileDataset'
        name = f'{split}_evaluator'
        if not cfg.get(name):
            continue
        metrics = cfg[name] if isinstance(cfg[name], list | tuple) else [cfg[name]]
        if [type_name(dataset) for dataset in members] == ['CocoFileDataset']:
            for metric in metrics:
                if (
                    type_name(metric) == 'CocoMetric'
                    and metric.get('ann_file')
                    and _is_local(metric)
                ):
                    metric['type'] = 'mmdet.CocoFileMetric'
        if report := _report({type_name(metric): metric for metric in metrics}, split):
            cfg[name] = [*metrics, report]


def _is_local(node: Any) -> bool:
    return (
        not node.get('backend_args')
        and '://' not in f'{node.get("data_root")}{node.get("ann_file")}'
    )


def _report(metrics: dict[str, Any], split: str) -> dict[str, Any] | None:
    """The metric that adds the loss, and the results by class where the toolbox gives none."""
    if 'Accuracy' in metrics and 'ClassReport' not in metrics:
        return {'type': 'mmpretrain.ClassReport'}
    if 'IoUMetric' in metrics and 'SegLossMetric' not in metrics and split == 'val':
        ignore_index = metrics['IoUMetric'].get('ignore_index', 255)
        return {'type': 'mmseg.SegLossMetric', 'ignore_index': ignore_index}
    return None
