"""The optimizer of a config whose backbone has been swapped."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from mmengine.config import Config

from rdnet_mm.cfg.overrides import scale_lr
from rdnet_mm.cfg.walk import nodes, type_name
from rdnet_mm.errors import UserError
from rdnet_mm.tasks import task_of

LR, WEIGHT_DECAY, LAYER_DECAY, WARM_UP_STEPS = 1e-4, 0.05, 0.9, 500
#: A higher learning rate was meant for training from scratch, and would ruin pretrained weights.
HIGHEST_LR = 5e-4
#: Runs of up to the first number of steps get a recipe's `short_run_lrs`, and those of at least
#: the second get `LR`.
SHORT_RUN, LONG_RUN = 200, 40_000


def warm_up(steps: int) -> dict[str, Any]:
    """The config of a linear learning rate warm-up."""
    return {'type': 'LinearLR', 'start_factor': 1e-3, 'end': steps, 'by_epoch': False}


def warm_up_length(steps: int, most: int) -> int:
    """5% of a run's `steps`, up to `most`."""
    return int(np.clip(steps // 20, 2, most))


def fit_learning_rates(cfg: Config, steps: int) -> None:
    """Set the learning rates of the backbone and the new layers for a run of `steps`.

    A short run has to move its new layers a long way in each step.
    """
    progress = np.interp(np.log(steps), np.log([SHORT_RUN, LONG_RUN]), [0, 1])
    backbone, new = (lr * (LR / lr) ** progress for lr in task_of(cfg).recipe.short_run_lrs)
    wrapper, share = cfg.optim_wrapper, float(f'{backbone / new:.2g}')
    scale_lr(cfg, float(new / wrapper.optimizer.lr))
    wrapper.optimizer.lr = float(f'{new:.2g}')
    if share != 1:
        wrapper.paramwise_cfg.custom_keys = {'backbone.': {'lr_mult': share}}


def adapt_optimizer(cfg: Config, parameters: Sequence[str], keep: bool) -> list[str]:
    """Give `cfg` AdamW with layer decay and a warm-up. Returns a line for each change.

    Args:
        parameters: The names of the new model's parameters.
        keep: Keep the original optimizer, and drop only the settings for the old backbone's layers.
    """
    wrapper = cfg.optim_wrapper
    if 'optimizer' not in wrapper:
        raise UserError('it has several optimizers.')
    old = dict(wrapper.get('paramwise_cfg') or {})
    old_keys = dict(old.pop('custom_keys', {}))
    is_adamw = type_name(wrapper.optimizer) == 'AdamW'
    new_lr = not is_adamw or wrapper.optimizer.lr > HIGHEST_LR  # SGD's does not carry over
    # In a config that `new` wrote, the lr is the heads', and holds only with the backbone's share.
    keep_share = keep or (not new_lr and wrapper.get('constructor') == 'LayerDecayConstructor')
    # Keep the `custom_keys` that match parameters of the necks and heads.
    others = [name for name in parameters if not name.startswith('backbone.')]
    keys = {
        key: value
        for key, value in old_keys.items()
        if any(key in name for name in others) or (keep_share and key.rstrip('.') == 'backbone')
    }
    changes = []
    if dropped := [key for key in old_keys if key not in keys]:
        changes.append(f"optimizer: dropped {len(dropped)} of the old backbone's `custom_keys`")
    custom: dict[str, Any] = {'custom_keys': keys} if keys else {}
    decay_rate = old.get('decay_rate') or old.get('layer_decay_rate')

    if keep and not decay_rate:
        if 'paramwise_cfg' in wrapper:
            wrapper.paramwise_cfg = old | custom
        return changes
    wrapper.constructor = 'LayerDecayConstructor'
    wrapper.paramwise_cfg = {'decay_rate': decay_rate if keep else LAYER_DECAY, **custom}
    if keep:
        changes.append(f'optimizer: its layer decay of {decay_rate} now follows the new backbone')
        return changes

    if new_lr:
        scale_lr(cfg, LR / wrapper.optimizer.lr)
    if not is_adamw:
        wrapper.optimizer = {'type': 'AdamW', 'lr': LR, 'weight_decay': WEIGHT_DECAY}
    steps = cfg.get('max_steps') or (cfg.get('train_cfg') or {}).get('max_iters')
    if new_lr and steps and not keys:  # a config's own `custom_keys` already share the lr out
        fit_learning_rates(cfg, steps)
    rates = f'{wrapper.optimizer.lr:g}'
    if share := wrapper.paramwise_cfg.get('custom_keys', {}).get('backbone.', {}).get('lr_mult'):
        rates += f' ({wrapper.optimizer.lr * share:.2g} for the backbone)'
    changes.append(
        f'optimizer: AdamW at {rates}, layer decay {LAYER_DECAY}, and no weight '
        'decay on norms and biases (--keep-optimizer keeps the original)'
    )
    schedule = cfg.get('param_scheduler') or []
    if not any(re.search('Linear|Warmup|Constant|Cycle', type_name(n)) for n in nodes(schedule)):
        schedulers = schedule if isinstance(schedule, list) else [schedule]
        length = warm_up_length(steps, WARM_UP_STEPS) if steps else WARM_UP_STEPS
        cfg.param_scheduler = [warm_up(length), *schedulers]
        changes.append(f'schedule: added a warm-up of {length} steps')
    return changes
