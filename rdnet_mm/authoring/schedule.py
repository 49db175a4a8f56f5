"""The batch size, the length and the learning rates of a run, from the amount of data."""

from math import ceil

import numpy as np
from mmengine.config import Config

from rdnet_mm.authoring.optimizer import fit_learning_rates, warm_up, warm_up_length
from rdnet_mm.errors import UserError
from rdnet_mm.tasks.recipe import Choices, Recipe

MIN_STEPS, MAX_STEPS = 200, 160_000


def set_schedule(cfg: Config, recipe: Recipe, choices: Choices, samples: int) -> str:
    """Size the batch and the schedule for epochs of `samples`, and describe them."""
    total = _set_batch(cfg, recipe, samples)
    if choices.epochs:
        steps = max(ceil(choices.epochs * samples / total), 2)  # a decay takes two steps
    else:
        steps = ceil(recipe.epochs * samples / total / 100) * 100
        steps = int(np.clip(steps, MIN_STEPS, MAX_STEPS))
    fit_learning_rates(cfg, steps)
    warm_up_steps, interval = warm_up_length(steps, 1500), max(steps // 10, 1)
    decay = {'type': 'PolyLR', 'power': 1.0, 'by_epoch': False}
    cfg.param_scheduler = [warm_up(warm_up_steps), decay]
    cfg.train_cfg = {'type': 'IterBasedTrainLoop', 'max_iters': steps, 'val_interval': interval}
    cfg.log_processor = {**(cfg.get('log_processor') or {}), 'by_epoch': False}
    cfg.default_hooks.logger.log_metric_by_epoch = False
    cfg.default_hooks.checkpoint.update(by_epoch=False, interval=interval, max_keep_ckpts=2)
    cfg.default_hooks.checkpoint.update(save_best=recipe.best_metric, rule='greater')
    epochs = round(steps * total / samples)
    summary = f'{steps:,} steps of {total} images ({epochs} epoch{"s" * (epochs != 1)})'
    if not choices.patience:
        return summary
    epoch_steps = ceil(samples / total)
    if (choices.patience + 1) * epoch_steps >= steps:
        raise UserError(
            f'--patience {choices.patience} could never stop a run of {summary}. '
            'Lower it, or raise `--epochs`.'
        )
    # The scores during the warm-up say little.
    cfg.train_cfg.update(val_interval=epoch_steps, val_begin=warm_up_steps)
    # With no `min_delta`, mmengine would take a tie for an improvement.
    rule = {'monitor': recipe.best_metric, 'rule': 'greater', 'min_delta': 1e-6}
    cfg.custom_hooks = [{'type': 'StopOnPlateauHook', 'patience': choices.patience, **rule}]
    return f'{summary}, with early stopping on {recipe.best_metric}'


def _set_batch(cfg: Config, recipe: Recipe, samples: int) -> int:
    """Take the largest power of two that leaves eight steps in an epoch, and return it.

    A batch of under 4 gives poor BatchNorm statistics, so for that, four steps are enough.
    """
    most = max(samples / 8, min(samples / 4, 4), 2)
    cfg.total_batch = total = min(2 ** int(np.log2(most)), recipe.max_batch)
    cfg.auto_scale_lr = {'enable': False, 'base_batch_size': total}
    cfg.train_dataloader.batch_size = min(cfg.train_dataloader.batch_size, total)
    cfg.auto_loader = {key: cfg.train_dataloader[key] for key in ('batch_size', 'num_workers')}
    cfg.train_dataloader.sampler = {'type': 'InfiniteSampler', 'shuffle': True}
    cfg.optim_wrapper.type = 'AutoAmpOptimWrapper'
    return total
