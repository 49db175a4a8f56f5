"""Find the checkpoint to resume from, and restore a runner's state from it."""

import random
import warnings
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.dist import broadcast_object_list
from mmengine.hooks import EarlyStoppingHook
from mmengine.optim import OptimWrapperDict
from mmengine.runner import Runner

from rdnet_mm.compat.classes import imported_classes
from rdnet_mm.engine.checkpoints.contents import describe_run, settings_text
from rdnet_mm.engine.checkpoints.load import load_into_runner, read
from rdnet_mm.engine.checkpoints.save import checkpoint_hook, checkpoint_location
from rdnet_mm.engine.checkpoints.work_dir import INTERIM, checkpoints_in
from rdnet_mm.errors import UserError, some
from rdnet_mm.tasks.dataset_check import leaves
from rdnet_mm.weights.files import verify
from rdnet_mm.weights.sources import fetch

#: If one of these has changed, the learning rates are computed again from the config.
_SCHEDULE = ('optimizer', 'paramwise_cfg', 'param_scheduler', 'steps', 'epoch_steps', 'lr_scale')
#: The attributes of a scheduler that depend on the length of the run.
_SPANS = ('T_max', 'total_iters', 'total_steps', 'warmup_end', 'milestones', 'periods', 'step_size')
#: These keep their state in files of their own, and not after every step.
UNSAVED_HOOKS = 'mmpretrain.engine.SwAVHook', 'mmcv.cnn.rfsearch.RFSearchHook'


def _restore_hooks(runner: Runner) -> None:
    state = runner.message_hub.get_info('hook_state') or {}
    stoppers = state.get('early_stopping', {})
    for hook in runner.hooks:
        saved = isinstance(hook, EarlyStoppingHook) and stoppers.get(hook.monitor)
        if saved:
            hook.wait_count, hook.best_score = int(saved['wait_count']), saved['best_score']
    if state.get('stopped_by') == settings_text(runner.cfg.get('custom_hooks')):
        runner.train_loop.stop_training = True
        runner.logger.info('A hook has ended this run. To continue, edit it in `custom_hooks`.')


def _stateful_parts(runner: Runner) -> list[str]:
    """The hooks and augmentations whose state no checkpoint holds, which make a resume inexact."""
    hooks = [hook for hook in runner.hooks if isinstance(hook, imported_classes(*UNSAVED_HOOKS))]
    dataset = runner.train_dataloader.dataset
    pipelines = [getattr(owner, 'pipeline', ()) for owner in (dataset, *leaves(dataset))]
    steps = [step for steps in pipelines for step in getattr(steps, 'transforms', steps) or ()]
    parts = [part for part in (*steps, *runner.model.modules()) if _has_own_state(part)]
    return list(dict.fromkeys(type(part).__name__ for part in hooks + parts))


def _has_own_state(part: object) -> bool:
    """Whether `part` caches samples, keeps a random size or has its own random generator."""
    generators = random.Random, np.random.Generator, np.random.RandomState
    return any(
        name in ('results_cache', '_input_size') or isinstance(value, generators)
        for name, value in getattr(part, '__dict__', {}).items()
    )


@dataclass
class Resume:
    source: str
    checkpoint: dict[str, Any]

    @classmethod
    def find(cls, runner: Runner, source: str | None) -> 'Resume | None':
        """Read `source`, or else the run's newest intact checkpoint, and adopt its seed.

        None means that the folder has no checkpoint at all.
        """
        if source is None:
            choice = [_newest_intact(runner) if runner.rank == 0 else None]
            broadcast_object_list(choice)
            if (source := choice[0]) is None:
                return None
        elif '://' not in source:
            source = str(fetch(source))  # turns another run's folder into its last checkpoint
        checkpoint = read(str(source))
        if not {'meta', 'optimizer', 'message_hub'} <= checkpoint.keys():
            raise UserError(
                f'{source} holds no optimizer state that can be resumed. To start a new run from '
                'its weights, pass it as `--from`.'
            )
        seed, asked = checkpoint['meta'].get('seed'), runner._randomness_cfg.get('seed')
        if seed is not None:  # mmengine would set it too late, after it builds the samplers
            if asked not in (None, seed):
                runner.logger.warning(f"Keeping the checkpoint's seed, {seed}, not {asked}.")
            runner._randomness_cfg = {**runner._randomness_cfg, 'seed': seed}
            runner.set_randomness(**runner._randomness_cfg)
        return cls(str(source), checkpoint)

    def micro_batch_size(self, total: int, ranks: int) -> int | None:
        """How many images a device took at once, if the batch and the devices are still these."""
        then = self.checkpoint['meta'].get('run') or {}
        if (then.get('total_batch'), then.get('devices')) != (total, ranks):
            return None
        return ceil(total / (ranks * then['passes']))

    def restore(self, runner: Runner) -> None:
        checkpoint, loop = self.checkpoint, runner.train_loop
        load_into_runner(runner, checkpoint, self.source)
        now = describe_run(runner)
        then = checkpoint['meta'].get('run') or {}  # a stock checkpoint has none
        loop._iter, loop._epoch = self._position(then, now)
        runner.message_hub.load_state_dict(checkpoint['message_hub'])
        _restore_hooks(runner)

        if then.get('optimizer_type', now['optimizer_type']) != now['optimizer_type']:
            raise self._refusal(f'it was trained with {then["optimizer_type"]}')
        edited = [key for key in _SCHEDULE if then.get(key, '?') != now[key]]
        try:
            _restore_optimizer(runner, checkpoint, edited)
        except UserError:
            raise
        except ValueError as error:
            raise self._refusal("its parameter groups are not the config's") from error

        log = runner.logger
        log.info(f'Resumed {self.source} after step {loop.iter} of {loop.max_iters}')
        if edited and then:
            log.info(f"The config's {some(edited, 6)} changed. Learning rates now follow it.")
        for key in 'devices', 'passes', 'total_batch', 'images':
            if then.get(key, now[key]) != now[key]:
                name = 'micro_batches' if key == 'passes' else key
                log.warning(f'The resume is not exact: {name} was {then[key]}, and is {now[key]}.')
        if parts := _stateful_parts(runner):
            log.warning(
                f'The resume starts at the right sample, but is not exact: {some(parts)} '
                'remembers earlier samples.'
            )

    def _position(self, then: dict[str, Any], now: dict[str, Any]) -> tuple[int, int]:
        step, epoch = self.checkpoint['meta']['iter'], self.checkpoint['meta']['epoch']
        if length := now['epoch_steps']:
            # Keep the place in the data. A stock checkpoint is taken at the end of an epoch.
            before = then.get('epoch_steps') or (step // epoch if epoch else length)
            step = step * length // before
            epoch = max(min(epoch, step // length), (step - 1) // length)
        if step > now['steps']:
            raise self._refusal(f'it is at step {step}, and the config ends at {now["steps"]}')
        return step, epoch

    def _refusal(self, reason: str) -> UserError:
        return UserError(
            f'Cannot resume {self.source}: {reason}. Undo that change, or start a new run from its '
            'weights with `--from`.'
        )


def _newest_intact(runner: Runner) -> str | None:
    last = Path(runner.work_dir, 'last_checkpoint')
    if last.is_file() and '://' in (remote := last.read_text()):
        return remote
    folder, template = checkpoint_location(runner)
    found = checkpoints_in(folder, template)
    if not getattr(checkpoint_hook(runner), 'save_optimizer', True):
        found = [path for path in found if path.match(INTERIM.format('*'))] or found
    for path in found:
        try:
            verify(path)
        except UserError as error:
            runner.logger.warning(f'{error} Trying the checkpoint before it.')
        else:
            return str(path)
    if found:
        raise UserError(
            f'None of the checkpoints in {folder} loads: {some([path.name for path in found])}. '
            'To start again, leave out `--resume`.'
        )
    runner.logger.info(f'{folder} holds no checkpoint, so this run starts afresh.')
    return None


def _restore_optimizer(runner: Runner, checkpoint: dict[str, Any], edited: list[str]) -> None:
    """Load the optimizer's state. If the schedule was `edited`, run the config's up to now."""
    wrapper, saved = runner.optim_wrapper, checkpoint['optimizer']
    schedulers, states = runner.param_schedulers, checkpoint.get('param_schedulers')
    if isinstance(wrapper, OptimWrapperDict):
        schedulers, states = schedulers or {}, states or {}
        runs = [(wrapper[k], saved[k], schedulers.get(k, []), states.get(k)) for k in saved]
    else:
        runs = [(wrapper, saved, schedulers or [], states)]
    for wrapper, saved, schedulers, states in runs:
        replay = bool(edited or (schedulers and not states))
        if replay and any(getattr(s, 'need_val_args', False) for s in schedulers):
            states, replay = _with_new_ends(schedulers, states, edited), False
        if replay:
            saved.pop('base_param_settings', None)
        for old, new in zip(saved['param_groups'], wrapper.optimizer.param_groups, strict=True):
            # Whether the optimizer is fused depends on this machine, not on the checkpoint.
            keys = new.keys() - {'params'} if replay else new.keys() & {'fused', 'foreach'}
            old.update({key: new[key] for key in keys})
        wrapper.load_state_dict(saved)
        if replay:
            _replay(schedulers, runner.train_loop)
        else:
            for scheduler, state in zip(schedulers, states or (), strict=True):
                scheduler.load_state_dict(state)


def _with_new_ends(
    schedulers: list[Any], states: list[dict[str, Any]] | None, edited: list[str]
) -> list[dict[str, Any]]:
    """The schedulers' states for a run of another length, where one follows a metric.

    Past metrics are not saved, so such a schedule cannot be replayed.
    """
    refusal = 'The schedule follows a metric, so its past cannot be computed again, and '
    if not states or len(states) != len(schedulers) or set(edited) - {'steps'}:
        what = some([key for key in edited if key != 'steps'] or ['param_scheduler'])
        raise UserError(f'{refusal}a resume can only change the length. Undo the edit of {what}.')
    for scheduler, state in zip(schedulers, states, strict=True):
        reshaped = any(state.get(key) != vars(scheduler).get(key) for key in _SPANS)
        if reshaped and state['_global_step'] < scheduler.end:
            raise UserError(
                f'{refusal}{type(scheduler).__name__} would take another shape in a run of this '
                'length. Resume at the old length, or start a new run with `--from`.'
            )
    return [{**state, 'end': s.end} for s, state in zip(schedulers, states, strict=True)]


def _replay(schedulers: list[Any], loop: Any) -> None:
    """Step new schedulers up to the loop's position, in the order in which training would."""
    length = len(loop.dataloader)
    with warnings.catch_warnings():
        warnings.simplefilter('ignore')  # that the optimizer has not stepped
        for step in range(1, loop.iter + 1):
            ends_epoch = step % length == 0 and step // length <= loop.epoch
            for scheduler in sorted(schedulers, key=lambda s: s.by_epoch):
                if ends_epoch or not scheduler.by_epoch:
                    scheduler.step()
