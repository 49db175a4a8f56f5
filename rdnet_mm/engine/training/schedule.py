"""Fit a config's schedule to another number of optimizer steps."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from math import ceil
from typing import Any

from rdnet_mm.errors import UserError

_POINTS = ('begin', 'end', 'warmup_end', 'T_max', 'step_size', 'total_steps')
_LISTS = ('milestones', 'periods')
_NOT_SCALABLE = ('Exponential',)
_WARM_UPS = ('Linear', 'Warmup', 'Constant')


def fit_schedule(
    schedulers: Sequence[Mapping[str, Any]], full_steps: int, steps: int, epoch_steps: int
) -> list[dict[str, Any]]:
    """Rescale scheduler configs from a run of `full_steps` to one of `steps`.

    Each result counts steps, unless it follows a metric. A phase that shrinks to under two steps
    is dropped, and a warm-up that is stated in steps never grows.
    """
    factor = Fraction(steps, full_steps)
    warm_up_ends = {
        s.get('end')
        for s in schedulers
        if _is_one_of(s, _WARM_UPS) and not s.get('begin') and not s.get('by_epoch', True)
    } - {full_steps}

    def scaled(value: float, by_epoch: bool) -> int:
        if by_epoch:
            return ceil(value * epoch_steps * factor)
        return ceil(value * (min(factor, Fraction(1)) if value in warm_up_ends else factor))

    fitted = []
    for old in schedulers:
        if _is_one_of(old, _NOT_SCALABLE):
            raise UserError(f'--max-iters cannot rescale {old["type"]}. Edit `param_scheduler`.')
        if _is_one_of(old, ['ReduceOnPlateau']):  # it counts validations, which keep their interval
            fitted.append({**old, **{k: ceil(old[k] * factor) for k in _POINTS if old.get(k)}})
            continue
        by_epoch = old.get('by_epoch', True)
        new = {'begin': 0, 'end': steps, **old, 'by_epoch': False}
        new.pop('convert_to_iter_based', None)
        new.update({key: scaled(old[key], by_epoch) for key in _POINTS if old.get(key)})
        new.update({key: [scaled(v, by_epoch) for v in old[key]] for key in _LISTS if key in old})
        if new['end'] - new['begin'] >= 2:
            fitted.append(new)
    return fitted


def _is_one_of(scheduler: Mapping[str, Any], kinds: Sequence[str]) -> bool:
    return any(kind in str(scheduler['type']) for kind in kinds)
