"""Hooks that keep the user informed. The runner adds them to every config."""

import sys
from collections.abc import Mapping
from functools import partial
from numbers import Real
from pathlib import Path
from time import monotonic
from typing import Any

from mmengine.dist import is_main_process
from mmengine.hooks import Hook, LoggerHook
from mmengine.registry import HOOKS
from mmengine.runner import Runner
from tqdm import tqdm

from rdnet_mm.drawing.curves import plot_curves
from rdnet_mm.engine.training.run_files import CURVES
from rdnet_mm.outputs import write_result


@HOOKS.register_module()
class ProgressHook(Hook):
    """Shows a bar during evaluation, and logs extra training steps if `LoggerHook`'s are far apart.

    Args:
        silence: The most seconds that training goes without a line in the log.
    """

    priority = 'LOW'

    def __init__(self, silence: float = 60) -> None:
        self.silence = silence
        self.last_line = -float('inf')

    def after_train_iter(self, runner: Runner, batch_idx: int, **_: Any) -> None:
        now = monotonic()
        if self._already_logged(runner, batch_idx):
            self.last_line = now
        elif now - self.last_line > self.silence or self.is_last_train_iter(runner):
            self.last_line = now
            _, line = runner.log_processor.get_log_after_iter(runner, batch_idx, 'train')
            runner.logger.info(line)

    def _already_logged(self, runner: Runner, batch_idx: int) -> bool:
        """`LoggerHook` logs at its interval, and at the end of an epoch that is shorter."""
        done, epoch_steps = batch_idx + 1, len(runner.train_dataloader)
        intervals = (hook.interval for hook in runner.hooks if isinstance(hook, LoggerHook))
        return any(done % n == 0 or (done == epoch_steps and done < n) for n in intervals)

    def _before_epoch(self, runner: Runner, mode: str = 'train') -> None:
        if mode != 'train':
            self.bar = tqdm(
                desc='Validating' if mode == 'val' else 'Testing',
                total=len(getattr(runner, f'{mode}_dataloader')),
                unit='batch',
                mininterval=0.2 if sys.stderr.isatty() else self.silence,
                disable=not is_main_process(),
            )

    def _after_iter(self, runner: Runner, mode: str = 'train', **_: Any) -> None:
        self.bar.update()
        if self.bar.n == self.bar.total:
            self.bar.close()


@HOOKS.register_module()
class LoaderWaitHook(Hook):
    """Warns once if the steps spend much of their time waiting for their batches.

    Args:
        share: The fraction of the time spent waiting above which it warns.
        steps, seconds: The shortest stretch of training over which that fraction is measured.
    """

    def __init__(self, share: float = 0.2, steps: int = 20, seconds: float = 60) -> None:
        self.share, self.steps, self.seconds = share, steps, seconds
        self.warned = False
        self.waited: float | None = None
        self._start_stretch()

    def _start_stretch(self) -> None:
        self.count, self.waiting, self.working = 0, 0.0, 0.0

    def before_train_iter(self, runner: Runner, **_: Any) -> None:
        self.start = monotonic()

    def after_train_iter(self, runner: Runner, **_: Any) -> None:
        loader = runner.train_dataloader
        before, self.waited = self.waited, getattr(loader, 'waited', None)
        if self.warned or before is None or self.waited is None:  # the first wait is for start-up
            return
        self.count += 1
        self.waiting += self.waited - before
        self.working += monotonic() - self.start
        whole = self.waiting + self.working
        if self.count < self.steps or whole < self.seconds:
            return
        if self.waiting > self.share * whole:
            self.warned = True
            runner.logger.warning(
                f'Training waits for the data loader {self.waiting / whole:.0%} of the time, with '
                f'{loader.num_workers} worker(s). If cores are idle, raise '
                '`train_dataloader.num_workers`. Otherwise it needs more cores, a faster disk or '
                'smaller image files.'
            )
        self._start_stretch()


@HOOKS.register_module()
class CurvesHook(Hook):
    """Keeps `curves.png` in the work folder: the training loss and the validation metrics.

    Args:
        points: About how many points the loss curve has. Each is the mean of its steps.
    """

    def __init__(self, points: int = 400) -> None:
        self.points = points

    def before_train(self, runner: Runner) -> None:
        # The message hub goes into checkpoints, so the curves survive a resume.
        self.curves = runner.message_hub.get_info('curves') or {'loss': [], 'metrics': {}}
        runner.message_hub.update_info('curves', self.curves)
        self.interval = max(runner.max_iters // self.points, 1)

    def after_train_iter(self, runner: Runner, **_: Any) -> None:
        history = runner.message_hub.log_scalars.get('train/loss')
        if history is not None and self.every_n_train_iters(runner, self.interval):
            self.curves['loss'].append((runner.iter + 1, float(history.mean(self.interval))))

    def after_val_epoch(self, runner: Runner, metrics: Mapping[str, Any] | None = None) -> None:
        if not hasattr(self, 'curves'):  # validation with no training
            return
        for name, value in (metrics or {}).items():
            if isinstance(value, Real):
                self.curves['metrics'].setdefault(name, []).append((runner.iter, float(value)))
        self.after_train(runner)

    def after_train(self, runner: Runner) -> None:
        if is_main_process():
            plot = partial(plot_curves, **self.curves)
            write_result('train', Path(runner.work_dir, CURVES), plot)


def last_scores(runner: Runner) -> dict[str, float]:
    """The scores of the latest validation, even if that was before a resume."""
    curves = (runner.message_hub.get_info('curves') or {}).get('metrics', {})
    step = max((points[-1][0] for points in curves.values()), default=None)
    return {name: points[-1][1] for name, points in curves.items() if points[-1][0] == step}
