"""Keep the meaning of a config that the first release's `swap` wrote from a shipped config.

In a checkout, such a config inherits our base configs, which have changed since: they choose the
micro-batch automatically, and the ImageNet recipe now matches the authors'. This undoes both
changes. The config is recognised by the comment on its first line.
"""

from typing import Any

from mmengine.config import Config

_FIRST_LINE = '# Written by `rdnet-mm swap`: the base, with'


def keep_swapped_recipe(cfg: Config) -> None:
    # The text of a config's bases comes before its own.
    inherited, _, own = (cfg.text or '').partition(_FIRST_LINE)
    if own and 'auto_loader' not in own:  # another micro-batch would change what BatchNorm sees
        cfg.pop('auto_loader', None)
    if not own or 'WarmupCosineLR' not in inherited:
        return

    def is_inherited(node: Any, kind: str) -> bool:
        return isinstance(node, dict) and node.get('type') == kind and kind not in own

    if is_inherited(scheduler := next(iter(cfg.param_scheduler or ()), None), 'WarmupCosineLR'):
        cfg.param_scheduler = _warm_up_then_cosine(scheduler)
    dataset = cfg.train_dataloader.dataset
    for step in (*cfg.get('train_pipeline', ()), *dataset.get('pipeline', ())):
        if is_inherited(step, 'TimmRandomResizedCrop'):
            step.update(type='RandomResizedCrop', interpolation='bicubic')
        if is_inherited(step, 'TimmRandAugment'):
            step.type = 'RandAugment'
    std = 0.01
    if is_inherited(cfg.default_hooks.get('scale_classifier'), 'ScaleClassifierHook'):
        std *= cfg.default_hooks.pop('scale_classifier').scale
    if is_inherited(cfg.model.head.get('init_cfg'), 'Kaiming'):
        cfg.model.head.init_cfg = {'type': 'Normal', 'layer': 'Linear', 'std': std}


def _warm_up_then_cosine(joined: Any) -> list[dict[str, Any]]:
    phases = [
        {'type': 'LinearLR', 'start_factor': joined.start_factor, 'end': joined.warmup_end},
        {
            'type': 'CosineAnnealingLR',
            'eta_min_ratio': joined.eta_min_ratio,
            'begin': joined.warmup_end,
        },
    ]
    return [{**phase, 'convert_to_iter_based': True} for phase in phases]
