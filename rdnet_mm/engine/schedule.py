"""Fit a config's schedule to another number of optimizer steps."""

from collections.abc import Mapping, Sequence
from math import ceil
from typing import Any

from rdnet_mm.errors import UserError

_LENGTHS = ('T_max', 'step_size', 'total_steps')
_LISTS = ('milestones', 'periods')
_NOT_SCALABLE = ('Exponential', 'ReduceOnPlateau')


def fit_schedule(
    schedulers: Sequence[Mapping[str, Any]], full_steps: int, steps: int, epoch_steps: int
) -> list[dict[str, Any]]:
    """Rescale scheduler configs from a run of `full_steps` to one of `steps`.

    Each result counts steps. A phase that shrinks to under two steps is dropped, and a warm-up
    that is stated in steps never grows.
    """
    factor = steps / full_steps
    fitted = []
    for scheduler in schedulers:
        kind = str(scheduler['type'])
        if any(name in kind for name in _NOT_SCALABLE):
            raise UserError(f'--max-iters cannot rescale {kind}. Edit `param_scheduler` instead.')
        by_epoch = scheduler.get('by_epoch', True)

        def scaled(value: float, by_epoch: bool = by_epoch) -> int:
            if by_epoch:
                return ceil(value * epoch_steps * steps / full_steps)
            if value == full_steps:
                return steps
            return ceil(round(value * min(factor, 1), 6))

        new = {key: value for key, value in scheduler.items() if key != 'convert_to_iter_based'}
        new['by_epoch'] = False
        new['begin'] = scaled(scheduler.get('begin', 0))
        new['end'] = scaled(scheduler['end']) if 'end' in scheduler else steps
        new.update({key: scaled(scheduler[key]) for key in _LENGTHS if scheduler.get(key)})
        new.update({key: list(map(scaled, scheduler[key])) for key in _LISTS if key in scheduler})
        if new['end'] - new['begin'] >= 2:
            fitted.append(new)
    return fitted
