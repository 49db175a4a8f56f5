"""The optimizer of a config whose backbone has been swapped."""

from collections.abc import Sequence
from typing import Any

from mmengine.config import Config

from rdnet_mm.cfg.overrides import scale_lr
from rdnet_mm.cfg.walk import nodes, type_name
from rdnet_mm.errors import UserError

LR, WEIGHT_DECAY, LAYER_DECAY, WARM_UP_STEPS = 1e-4, 0.05, 0.9, 500
#: A higher rate than this was set for training from scratch, and would wipe pretrained weights.
HIGHEST_LR = 5e-4


def adapt_optimizer(cfg: Config, parameters: Sequence[str], keep: bool) -> list[str]:
    """Give `cfg` AdamW with layer decay, or with `keep` only take out the old backbone's parts."""
    wrapper = cfg.optim_wrapper
    if 'optimizer' not in wrapper:
        raise UserError('it has several optimizers.')
    old = dict(wrapper.get('paramwise_cfg') or {})
    old_keys = dict(old.pop('custom_keys', {}))
    # A key still means something if it picks out parameters of the necks and heads.
    others = [name for name in parameters if not name.startswith('backbone.')]
    keys = {
        key: value
        for key, value in old_keys.items()
        if any(key in name for name in others) or (keep and key.rstrip('.') == 'backbone')
    }
    changes = []
    if dropped := [key for key in old_keys if key not in keys]:
        changes.append(f"optimizer: dropped {len(dropped)} of the old backbone's `custom_keys`")
    custom: dict[str, Any] = {'custom_keys': keys} if keys else {}
    rate = old.get('decay_rate') or old.get('layer_decay_rate')

    if keep and not rate:
        if 'paramwise_cfg' in wrapper:
            wrapper.paramwise_cfg = old | custom
        return changes
    wrapper.constructor = 'LayerDecayConstructor'
    wrapper.paramwise_cfg = {'decay_rate': rate if keep else LAYER_DECAY, **custom}
    if keep:
        return [*changes, f'optimizer: its layer decay of {rate} now follows the new backbone']

    if type_name(wrapper.optimizer) != 'AdamW':  # a rate for SGD means nothing to AdamW
        scale_lr(cfg, LR / wrapper.optimizer.lr)
        wrapper.optimizer = {'type': 'AdamW', 'lr': LR, 'weight_decay': WEIGHT_DECAY}
    elif wrapper.optimizer.lr > HIGHEST_LR:
        scale_lr(cfg, LR / wrapper.optimizer.lr)
    changes.append(
        f'optimizer: AdamW at {wrapper.optimizer.lr:g}, layer decay {LAYER_DECAY}, and no weight '
        'decay on norms and biases (--keep-optimizer keeps the original)'
    )
    schedule = cfg.get('param_scheduler') or []
    kinds = [type_name(node) for node in nodes(schedule)]
    if not any(
        word in kind for kind in kinds for word in ('Linear', 'Warmup', 'Constant', 'Cycle')
    ):
        warm_up = {
            'type': 'LinearLR',
            'start_factor': 1e-3,
            'end': WARM_UP_STEPS,
            'by_epoch': False,
        }
        cfg.param_scheduler = [warm_up, *(schedule if isinstance(schedule, list) else [schedule])]
        changes.append(f'schedule: added a warm-up of {WARM_UP_STEPS} steps')
    return changes
