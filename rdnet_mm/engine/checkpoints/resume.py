"""Find the checkpoint to go on from, and put a runner back where that run stood."""

import warnings
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from typing import Any

from mmengine.dist import barrier, broadcast_object_list
from mmengine.hooks import EarlyStoppingHook
from mmengine.optim import OptimWrapperDict

from rdnet_mm.cfg.walk import nodes, plain
from rdnet_mm.engine.checkpoints import load as checkpoints
from rdnet_mm.engine.checkpoints.save import checkpoint_hook
from rdnet_mm.engine.checkpoints.work_dir import (
    INTERIM,
    checkpoints_in,
    position,
    progress,
    set_aside,
)
from rdnet_mm.engine.training.hook_schedule import is_one_of
from rdnet_mm.engine.training.loader import stateful_parts
from rdnet_mm.errors import UserError, some
from rdnet_mm.weights.files import verify
from rdnet_mm.weights.sources import fetch

#: Under other values of these, a checkpoint's learning rates are not the config's.
_SCHEDULE = ('optimizer', 'paramwise_cfg', 'param_scheduler', 'steps', 'epoch_steps', 'lr_scale')
#: What gives a scheduler's curve its shape in time.
_SPANS = ('T_max', 'total_iters', 'total_steps', 'warmup_end', 'milestones', 'periods', 'step_size')
#: What `EarlyStoppingHook` remembers. The other stock hooks save their state, or have none.
_EARLY_STOPPING = ('wait_count', 'best_score')
#: These keep their state in files of their own, and not after every step.
_UNSAVED_HOOKS = {'SwAVHook', 'RFSearchHook'}


def describe_run(runner: Any) -> dict[str, Any]:
    """The settings that a resume compares."""
    loop, wrapper = runner.train_loop, runner.cfg.get('optim_wrapper') or {}
    batch = getattr(loop.dataloader.batch_sampler, 'batch_size', 1) * runner.world_size
    total = plan.total if (plan := getattr(loop, 'plan', None)) else batch
    return {
        **{key: _text(wrapper.get(key)) for key in ('optimizer', 'paramwise_cfg')},
        'param_scheduler': _text(runner.cfg.get('param_scheduler')),
        'steps': loop.max_iters,
        'epoch_steps': len(loop.dataloader) if hasattr(loop, 'run_epoch') else None,
        'lr_scale': total if (runner.auto_scale_lr or {}).get('enable') else None,
        'optimizer_type': type(getattr(runner.optim_wrapper, 'optimizer', None)).__name__,
        'total_batch': total,
        'passes': plan.micro_batches if plan else 1,
        'devices': runner.world_size,
        'images': len(loop.dataloader.dataset),
    }


def hook_state(runner: Any) -> dict[str, Any]:
    """What the hooks remember, and which hooks ended the run if it was stopped early."""
    stopped = getattr(runner.train_loop, 'stop_training', False)
    return {
        'early_stopping': {
            hook.monitor: {name: float(getattr(hook, name)) for name in _EARLY_STOPPING}
            for hook in runner.hooks
            if isinstance(hook, EarlyStoppingHook)
        },
        'stopped_by': _text(runner.cfg.get('custom_hooks')) if stopped else None,
    }


def _restore_hooks(runner: Any) -> None:
    state = runner.message_hub.get_info('hook_state') or {}
    stoppers = state.get('early_stopping', {})
    for hook in runner.hooks:
        saved = isinstance(hook, EarlyStoppingHook) and stoppers.get(hook.monitor)
        if saved:
            hook.wait_count, hook.best_score = int(saved['wait_count']), saved['best_score']
    if state.get('stopped_by') == _text(runner.cfg.get('custom_hooks')):
        runner.train_loop.stop_training = True
        runner.logger.info('A hook has ended this run. To train on, change it in `custom_hooks`.')


def _text(settings: Any) -> str:
    return repr(plain(settings))


def _place(runner: Any) -> tuple[Path, str]:
    """The folder of the run's checkpoints, and the form of their names."""
    saver = checkpoint_hook(runner)
    return (
        (saver.folder(runner), saver.filename_tmpl) if saver else (Path(runner.work_dir), INTERIM)
    )


@dataclass
class Resume:
    source: str
    checkpoint: dict[str, Any]

    @classmethod
    def find(cls, runner: Any, source: str | None) -> 'Resume | None':
        """Read `source`, or else the run's newest sound checkpoint, and take on its seed.

        None means that the folder has no checkpoint at all.
        """
        if source and Path(source).expanduser().resolve() == Path(runner.work_dir).resolve():
            source = None
        if source is None:
            choice = [_newest_sound(runner) if runner.rank == 0 else None]
            broadcast_object_list(choice)
            if (source := choice[0]) is None:
                return None
        elif '://' not in source:
            source = str(fetch(source))  # another run's folder stands for a file
        checkpoint = checkpoints.read(str(source))
        if not {'meta', 'optimizer', 'message_hub'} <= checkpoint.keys():
            raise UserError(
                f'{source} holds no optimizer state that can be resumed. To start a new run from '
                'its weights, pass `--cfg-options load_from=FILE`.'
            )
        seed, asked = checkpoint['meta'].get('seed'), runner._randomness_cfg.get('seed')
        if seed is not None:  # before the samplers are built, which the stock runner is not
            if asked not in (None, seed):
                runner.logger.warning(
                    f"Keeping the checkpoint's seed, {seed}, in place of {asked}."
                )
            runner._randomness_cfg = {**runner._randomness_cfg, 'seed': seed}
            runner.set_randomness(**runner._randomness_cfg)
        return cls(str(source), checkpoint)

    def micro_batch_size(self, total: int, ranks: int) -> int | None:
        """How many images a device took at once, if the batch and the devices are still these."""
        then = self.checkpoint['meta'].get('run') or {}
        if (then.get('total_batch'), then.get('devices')) != (total, ranks):
            return None
        return ceil(total / (ranks * then['passes']))

    def restore(self, runner: Any) -> None:
        checkpoint, loop = self.checkpoint, runner.train_loop
        runner.adopt(checkpoint, self.source)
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
                log.warning(f'The resume is not exact: {key} was {then[key]}, and is {now[key]}.')
        parts = [type(hook).__name__ for hook in runner.hooks if is_one_of(hook, _UNSAVED_HOOKS)]
        if parts := parts + stateful_parts(loop.dataloader.dataset, runner.model):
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
            'weights with `--cfg-options load_from=FILE`.'
        )


def _newest_sound(runner: Any) -> str | None:
    last = Path(runner.work_dir, 'last_checkpoint')
    if last.is_file() and '://' in (remote := last.read_text()):
        return remote
    folder, template = _place(runner)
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


def _restore_optimizer(runner: Any, checkpoint: dict[str, Any], edited: list[str]) -> None:
    """Load the optimizer's state. If the schedule was `edited`, run the config's up to now."""
    wrapper, saved = runner.optim_wrapper, checkpoint['optimizer']
    schedulers, states = runner.param_schedulers, checkpoint.get('param_schedulers')
    if isinstance(wrapper, OptimWrapperDict):
        runs = [
            (wrapper[k], saved[k], (schedulers or {}).get(k, []), (states or {}).get(k))
            for k in saved
        ]
    else:
        runs = [(wrapper, saved, schedulers or [], states)]
    for wrapper, saved, schedulers, states in runs:
        replay = bool(edited or (schedulers and not states))
        if replay and any(getattr(s, 'need_val_args', False) for s in schedulers):
            states, replay = _with_new_ends(schedulers, states, edited), False
        if replay:
            saved.pop('base_param_settings', None)
        for old, new in zip(saved['param_groups'], wrapper.optimizer.param_groups, strict=True):
            # Which kernel steps the optimizer depends on this machine, not on the checkpoint.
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
    """The states for a run of another length. Past metrics are gone, so nothing can be replayed."""
    refusal = 'The schedule follows a metric, so its past cannot be computed again, and '
    if not states or len(states) != len(schedulers) or set(edited) - {'steps'}:
        what = some([key for key in edited if key != 'steps'] or ['param_scheduler'])
        raise UserError(
            f'{refusal}only the length can change at a resume. Undo the edit of {what}.'
        )
    for scheduler, state in zip(schedulers, states, strict=True):
        reshaped = any(state.get(key) != vars(scheduler).get(key) for key in _SPANS)
        if reshaped and state['_global_step'] < scheduler.end:
            raise UserError(
                f'{refusal}{type(scheduler).__name__} would take another shape in a run of this '
                'length. Resume at the old length, or start from `load_from`.'
            )
    return [{**state, 'end': s.end} for s, state in zip(schedulers, states, strict=True)]


def _replay(schedulers: list[Any], loop: Any) -> None:
    length = len(loop.dataloader)
    with warnings.catch_warnings():
        warnings.simplefilter('ignore')  # that the optimizer has not stepped
        for step in range(1, loop.iter + 1):
            ends_epoch = step % length == 0 and step // length <= loop.epoch
            for scheduler in sorted(schedulers, key=lambda s: s.by_epoch):
                if ends_epoch or not scheduler.by_epoch:
                    scheduler.step()


def clear_folder(runner: Any, resume: Resume | None) -> None:
    """Move aside the checkpoints that are not this run's past, so that none is overwritten."""
    folder, template = _place(runner)
    if runner.rank == 0:
        for partial in folder.glob('.*.partial'):
            partial.unlink()
        others = checkpoints_in(folder, template, best=True)
        if resume and Path(resume.source).resolve().parent == folder.resolve():
            reached = position(resume.checkpoint['meta'])[:2]
            others = [path for path in others if progress(path)[:2] > reached]
        if not resume:
            _keep_starting_weights(runner, others)
        if others:
            earlier = set_aside(others, folder / f'before_{runner.timestamp}')
            Path(runner.work_dir, 'last_checkpoint').unlink(missing_ok=True)
            runner.logger.info(f'Moved {some([path.name for path in others])} to {earlier}')
    barrier()


def _keep_starting_weights(runner: Any, moving: list[Path]) -> None:
    sources = [
        runner._load_from,
        *(node.get('checkpoint') for node in nodes(runner.cfg.get('model'))),
    ]
    for source in filter(None, sources):
        if Path(source).resolve() in map(Path.resolve, moving):
            raise UserError(
                f'This run starts from {source}, in its own work folder, where it would displace '
                'that file. Pass another `--work-dir`.'
            )
