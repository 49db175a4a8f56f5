"""In any config, replace each stock part that can be silently wrong with our own.

A replacement takes the stock part's arguments, and gives the same results on valid input.
"""

from collections.abc import Mapping
from typing import Any

from mmengine.config import Config

from rdnet_mm.cfg.read import name_toolbox
from rdnet_mm.cfg.walk import SPLITS, nodes, type_name
from rdnet_mm.engine.evaluation.loops import UnpaddedTestLoop, UnpaddedValLoop, stack_or_list
from rdnet_mm.tasks import all_tasks


def upgrade(cfg: Config) -> None:
    """Edit `cfg` in place. A second call changes nothing."""
    name_toolbox(cfg)
    safe_types = {stock: ours for task in all_tasks() for stock, ours in task.safe_types.items()}
    for node in nodes(cfg.get('model')):
        if type_name(node) in safe_types:
            node['type'] = safe_types[type_name(node)]
    if hooks := cfg.get('custom_hooks'):  # it would end the run at a NaN loss, which we skip
        cfg.custom_hooks = [
            hook
            for hook in hooks
            if not isinstance(hook, Mapping) or type_name(hook) != 'CheckInvalidLossHook'
        ]
    for split in SPLITS:
        if isinstance(loader := cfg.get(f'{split}_dataloader'), Mapping):
            _upgrade_data(cfg, split, loader)
            if split != 'train':
                _upgrade_loop(cfg, split, loader)


def _upgrade_data(cfg: Config, split: str, loader: Any) -> None:
    evaluator = cfg.get(f'{split}_evaluator') or []
    given = evaluator if isinstance(evaluator, list | tuple) else [evaluator]
    metrics = list(given)
    for task in all_tasks():
        task.make_data_safe(loader, metrics)
    if len(metrics) > len(given):
        cfg[f'{split}_evaluator'] = metrics


def _upgrade_loop(cfg: Config, split: str, loader: Any) -> None:
    loop = cfg.get(f'{split}_cfg')
    if isinstance(loop, Mapping) and type_name(loop) in ('', 'ValLoop', 'TestLoop'):
        ours = UnpaddedValLoop if split == 'val' else UnpaddedTestLoop
        cfg[f'{split}_cfg'] = {**loop, 'type': ours.__name__}
        collate = loader.get('collate_fn')
        if isinstance(collate, Mapping) and type_name(collate) == 'default_collate':
            loader['collate_fn'] = {'type': stack_or_list.__name__}
