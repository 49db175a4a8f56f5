"""Write checkpoints so that a kill or a full disk, at any moment, leaves the last good one."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from mmengine.dist import all_gather_object, is_main_process
from mmengine.hooks import CheckpointHook
from mmengine.registry import HOOKS
from mmengine.runner import Runner, save_checkpoint

from rdnet_mm.engine.checkpoints.work_dir import INTERIM, checkpoints_in
from rdnet_mm.errors import UserError
from rdnet_mm.outputs import write_whole


def save_whole(path: Path, write: Callable[[Path], object]) -> None:
    advice = (
        'Earlier checkpoints are intact. Make room, or lower '
        '`default_hooks.checkpoint.max_keep_ckpts`, then `--resume`.'
    )
    write_whole(path, write, advice)


def stream(checkpoint: Mapping[str, Any], path: Path) -> None:
    """`torch.save`, but a failed write raises the OSError that torch hides in a RuntimeError."""
    with path.open('wb') as file:
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:
            raise error.__context__ or error from None


def write_checkpoint(checkpoint: dict[str, Any], folder: str, name: str, *backend: Any) -> None:
    """Write to a folder or a URL. `backend` is mmengine's `file_client_args` and `backend_args`."""
    if '://' in str(folder):  # uploads to an object store are atomic already
        save_checkpoint(checkpoint, f'{folder.rstrip("/")}/{name}', *backend)
    else:  # mmengine would first copy the whole file into memory
        Path(folder).mkdir(parents=True, exist_ok=True)
        save_whole(Path(folder, name), lambda draft: stream(checkpoint, draft))


class _DeleteLater:
    """A file backend that only records what it is asked to remove."""

    def __init__(self, backend: Any) -> None:
        self.backend = backend
        self.to_remove: list[str] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self.backend, name)

    def remove(self, path: str) -> None:
        self.to_remove.append(path)


@HOOKS.register_module()
class SafeCheckpointHook(CheckpointHook):
    """A `CheckpointHook` that deletes old checkpoints only after the new one has been saved.

    It also saves `interim_STEP.pth`: before a validation, at a stop, and every `interim_minutes`.
    Such a file lasts until there are two newer checkpoints, or the run ends.
    """

    file_backend: Any
    last_ckpt: Any
    _saving_best = False
    _postponed: tuple[int, dict[str, int]] | None = None

    def __init__(self, *args: Any, interim_minutes: float = 30, **options: Any) -> None:
        super().__init__(*args, **options)
        self.interim_minutes = interim_minutes
        self._saved(step=None)

    def folder(self, runner: Runner) -> Path:
        """Where checkpoints go. `before_train` puts that in `out_dir`, but a resume comes first."""
        if self.out_dir is None or hasattr(self, 'file_backend'):
            return Path(self.out_dir or runner.work_dir)
        own = self.out_dir == runner.work_dir
        return Path(self.out_dir) if own else Path(self.out_dir, Path(runner.work_dir).name)

    def save_interim(self, runner: Runner) -> None:
        """Save the run between two steps, unless that has been done."""
        if self.saved_step == runner.iter:
            return
        name, meta = INTERIM.format(runner.iter), {'epoch': runner.epoch, 'iter': runner.iter}
        with self._replacing(runner):
            runner.save_checkpoint(self.out_dir, name, meta=meta, backend_args=self.backend_args)
            self._point_to(runner, self.file_backend.join_path(self.out_dir, name))
        self._saved(runner.iter)

    def after_val_iter(self, runner: Runner, **_: Any) -> None:
        # The run was saved before it began to validate, so a stop need not wait for the end.
        request = getattr(runner._train_loop, 'stop_request', None)
        # Ranks can synchronise after each batch only if they all have the same number of batches.
        even = runner.world_size == 1 or getattr(runner.val_dataloader.sampler, 'round_up', False)
        can_stop = request and even and self.saved_step == runner.iter
        if can_stop and (number := max(all_gather_object(runner.train_loop.stop_request.number))):
            runner.train_loop.stop(number)

    def after_train(self, runner: Runner) -> None:
        super().after_train(runner)
        self._drop_interims(runner, keep=1)
        runner.logger.info(f'Training has finished. Its checkpoints are in {self.out_dir}')

    def _save_checkpoint_with_step(self, runner: Runner, step: int, meta: dict[str, int]) -> None:
        if self._saving_best:  # mmengine saves the run again here; wait until all hooks have run
            self._postponed = step, meta
            return
        with self._replacing(runner):
            super()._save_checkpoint_with_step(runner, step, meta)
            self._point_to(runner, self.last_ckpt)
        if self.save_optimizer:
            self._saved(meta['iter'])

    def _save_best_checkpoint(self, runner: Runner, metrics: Mapping[str, Any]) -> None:
        if unknown := sorted(set(getattr(self, 'key_indicators', ())) - {'auto', *metrics}):
            raise UserError(
                f'save_best={unknown[0]!r} is none of the scores: {", ".join(metrics)}. '
                'Change it, then `--resume`.'
            )
        self._saving_best = True
        try:
            with self._replacing(runner):
                super()._save_best_checkpoint(runner, metrics)
        finally:
            self._saving_best = False

    def after_val(self, runner: Runner) -> None:
        postponed, self._postponed = self._postponed, None
        if postponed:
            self._save_checkpoint_with_step(runner, *postponed)

    def _point_to(self, runner: Runner, checkpoint: str) -> None:
        """Name `checkpoint` in `last_checkpoint`, so that it is found from any current folder."""
        if '://' not in checkpoint and self.out_dir != runner.work_dir:
            checkpoint = str(Path(checkpoint).absolute())
        if is_main_process():
            save_whole(Path(runner.work_dir, 'last_checkpoint'), lambda p: p.write_text(checkpoint))

    def _saved(self, step: int | None) -> None:
        self.saved_step = step
        self.next_interim = time.monotonic() + 60 * self.interim_minutes

    @contextmanager
    def _replacing(self, runner: Runner) -> Iterator[None]:
        """Hold back deletions until the save inside has succeeded."""
        backend = self.file_backend
        self.file_backend = held = _DeleteLater(backend)
        try:
            yield
        finally:
            self.file_backend = backend
        in_use = [getattr(self, 'best_ckpt_path', None), self.last_ckpt]
        in_use += getattr(self, 'best_ckpt_path_dict', {}).values()
        for path in held.to_remove:
            # A run resumed into a new folder remembers the old folder's best, which is not its own.
            if path not in in_use and Path(path).parent == self.folder(runner):
                backend.remove(path)
        self._drop_interims(runner, keep=2)

    def _drop_interims(self, runner: Runner, keep: int) -> None:
        any_interim = any(self.folder(runner).glob(INTERIM.format('*')))
        if any_interim and is_main_process():
            found = checkpoints_in(self.folder(runner), self.filename_tmpl)
            interims = [path for path in found if path.match(INTERIM.format('*'))]
            resumable = found if self.save_optimizer else interims
            for path in {*interims} - {*resumable[:keep]}:
                path.unlink()


def checkpoint_hook(runner: Runner) -> SafeCheckpointHook | None:
    return next((hook for hook in runner.hooks if isinstance(hook, SafeCheckpointHook)), None)


def checkpoint_location(runner: Runner) -> tuple[Path, str]:
    """The folder of the run's checkpoints, and the template of their names."""
    if saver := checkpoint_hook(runner):
        return saver.folder(runner), saver.filename_tmpl
    return Path(runner.work_dir), INTERIM
