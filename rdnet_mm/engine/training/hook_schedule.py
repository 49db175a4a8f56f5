"""Fit the hooks that act at a stated epoch or iteration to a run of another length.

Under `--max-iters`, a hook that is set for epoch 90 of 100 acts 90% of the way through the run.
"""

from typing import Any

from mmengine.runner import Runner

from rdnet_mm.compat.classes import imported_classes

#: The stock hooks whose settings are points in the schedule. Intervals are not fitted.
SCHEDULED_HOOKS = (
    'mmengine.hooks.EMAHook',
    'mmdet.engine.PipelineSwitchHook',
    'mmdet.engine.YOLOXModeSwitchHook',
    'mmdet.engine.SetEpochInfoHook',
    'mmpretrain.engine.SwitchRecipeHook',
    'mmpretrain.engine.WarmupParamHook',
    'mmpretrain.engine.DenseCLHook',
    'mmpretrain.engine.SwAVHook',
)


def fit_hooks(runner: Runner) -> list['FittedHook']:
    """Wrap the runner's scheduled hooks in place. Returns those that act when an epoch begins."""
    scheduled = imported_classes(*SCHEDULED_HOOKS)
    runner.hooks[:] = [FittedHook(h) if isinstance(h, scheduled) else h for h in runner.hooks]
    fitted = (hook for hook in runner.hooks if isinstance(hook, FittedHook))
    return [hook for hook in fitted if 'before_train_epoch' in hook.hook.get_triggered_stages()]


class FittedHook:
    """Wraps a hook so that it sees the matching epoch and iteration of the full-length run."""

    def __init__(self, hook: Any) -> None:
        self.hook = hook
        self.epochs_begun = 0

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.hook, name)
        if name not in self.hook.stages:
            return found
        return lambda runner, **arguments: found(_FullRun(runner), **arguments)

    def before_train_epoch(self, runner: Runner) -> None:
        """Begin each of the config's epochs that the next step reaches. It may be mid-epoch."""
        run = _FullRun(runner)
        for epoch in range(self.epochs_begun, run.epoch + 1):
            run.epoch, self.epochs_begun = epoch, epoch + 1
            self.hook.before_train_epoch(run)


class _FullRun:
    """A view of the runner with the full-length run's counters.

    If one step stands for several steps of that run, it counts as the last of them.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner, loop = runner, runner.train_loop
        self.max_iters, self.max_epochs = loop.full_steps, loop.full_epochs
        reached = ((loop.iter + 1) * loop.full_steps - 1) // loop.max_iters
        self.iter = min(reached, loop.full_steps - 1)
        self.epoch = self.iter * loop.full_epochs // loop.full_steps

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)
