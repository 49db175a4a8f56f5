"""mmengine's training loops, with gradient accumulation, exact resuming and a NaN guard."""

import time
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from itertools import islice, pairwise
from math import ceil
from signal import Signals
from typing import Any

import torch
from mmengine.dist import all_gather_object, barrier
from mmengine.registry import LOOPS
from mmengine.runner import BaseLoop, EpochBasedTrainLoop, IterBasedTrainLoop, Runner

from rdnet_mm.cfg.walk import type_name
from rdnet_mm.data.files import printable
from rdnet_mm.data.randomness import reseed
from rdnet_mm.engine.checkpoints.save import SafeCheckpointHook, checkpoint_hook
from rdnet_mm.engine.optim.wrapper import AutoAmpOptimWrapper
from rdnet_mm.engine.training import samplers, signals
from rdnet_mm.engine.training.accumulation import accumulate
from rdnet_mm.engine.training.batching import BatchPlan
from rdnet_mm.engine.training.guard import StepGuard
from rdnet_mm.engine.training.hook_schedule import fit_hooks
from rdnet_mm.engine.training.loader import TrainLoader
from rdnet_mm.errors import UserError
from rdnet_mm.tasks.label_check import LabelCheck


class StepLoop(BaseLoop):
    """What both loops share.

    Args:
        plan: How to split each batch. Without a plan a batch runs whole, as in mmengine.
        max_steps: Run this many iterations. `full_steps` and `full_epochs` keep the length that
            the config states.
    """

    by_epoch = False
    dataloader: TrainLoader
    stop_training: bool

    def __init__(
        self,
        runner: Runner,
        dataloader: Any,
        plan: BatchPlan | None = None,
        max_steps: int | None = None,
        **options: Any,
    ) -> None:
        own_seeds = runner._randomness_cfg.get('diff_rank_seed', False)
        stock = runner.build_dataloader(dataloader, seed=runner.seed, diff_rank_seed=own_seeds)
        if not len(stock):
            raise UserError('The training set gives no batch. `rdnet-mm check CONFIG` may say why.')
        samplers.cache_image_sizes(stock.batch_sampler)
        check = LabelCheck(runner.model, len(getattr(stock.dataset, 'CLASSES', None) or ()))
        loader = TrainLoader(stock, (runner.seed, runner.rank), check)
        super().__init__(runner=runner, dataloader=loader, **options)
        self.plan = plan
        self.full_steps: int = self._max_iters
        self.full_epochs: int = self._max_epochs
        self._max_iters: int = max_steps or self.full_steps
        if self._max_iters < self.full_steps:  # or a short run would end before it validates
            self.val_begin: int = -(-self.val_begin * self._max_iters // self.full_steps)
        self.stop_request = signals.StopRequest()

    def run(self) -> Any:
        runner = self.runner
        self.guard = StepGuard(runner.model)
        self.saver: SafeCheckpointHook | None = checkpoint_hook(runner)
        self.epoch_hooks = fit_hooks(runner) if self._max_iters != self.full_steps else []
        self._last_batch: Any = None
        if runner.val_loop is not None:
            loader = runner.val_dataloader
            loader.worker_init_fn = signals.Shielded(loader.worker_init_fn)
        # An epoch's last step may have been saved before the hooks that end the epoch.
        epoch_is_open = self.by_epoch and self._epoch < self._max_epochs
        finished = self._iter >= self._max_iters and not epoch_is_open
        with self.stop_request, signals.deferring_worker_deaths():
            try:
                runner.call_hook('before_train')
                if not (finished or self.stop_training):
                    self.validate_if_missed()
                    self.train()
                elif runner.val_loop is not None:  # a stop may have cut the last validation short
                    self.validate()
                runner.call_hook('after_train')
            finally:
                self.dataloader.stop_workers()
        return runner.model

    def train(self) -> None:
        raise NotImplementedError

    def batches(self, indices: Iterable[Iterable[Any]]) -> Generator[Any, None, None]:
        """The next steps' batches. If one fails to load, the run is saved before the error."""
        try:
            for batch in self.dataloader.load(indices, self._iter):
                self._last_batch = batch
                yield batch
        except Exception as error:
            can_discard = isinstance(self.runner.optim_wrapper, AutoAmpOptimWrapper)
            if self.runner.world_size == 1:
                self.save()
            elif self._last_batch is not None and can_discard:
                # The other ranks are in the next step already. Join it, to report the failure.
                self.step(0, self._last_batch, failure=error)
            raise

    def save(self) -> None:
        if self.saver and self._iter:
            self.saver.save_interim(self.runner)

    def step(self, batch_idx: int, batch: Any, failure: Exception | None = None) -> None:
        """Take one optimizer step. After any rank's `failure`, all discard it, save and raise."""
        runner = self.runner
        reseed(runner.seed, runner.rank, self._iter)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(torch.initial_seed())
        runner.call_hook('before_train_iter', batch_idx=batch_idx, data_batch=batch)
        overdue = bool(self.saver and time.monotonic() > self.saver.next_interim)
        requests = [self.stop_request.number, overdue, failure is not None]
        logs, (stop, save, failed) = self._guarded_step(batch, requests)
        if failed:
            self.save()
            reasons = all_gather_object(failure and f'Rank {runner.rank} could not load: {failure}')
            raise failure or UserError(next(filter(None, reasons)))
        outputs = {name: torch.tensor(value, dtype=torch.float64) for name, value in logs.items()}
        runner.call_hook('after_train_iter', batch_idx=batch_idx, data_batch=batch, outputs=outputs)
        self._iter += 1
        # With `accumulative_counts`, wait for the update: checkpoints hold no gradients.
        if self._iter % getattr(runner.optim_wrapper, '_accumulative_counts', 1):
            return
        if stop or save:
            self.save()
        if stop:
            barrier()
            self.stop(stop)

    def stop(self, number: int) -> None:
        self.runner.logger.info(
            f'Stopped by {Signals(number).name} after step {self._iter}. Continue with `--resume`.'
        )
        raise signals.Stopped(number)

    def validate_if_missed(self) -> None:
        """If the resumed checkpoint was saved just before a validation, run that validation."""
        mid_epoch = self.by_epoch and self._iter != self._epoch * len(self.dataloader)
        validated = self.runner.message_hub.get_info('last_validation') == self._done
        if self._iter and not mid_epoch and not validated:
            self.validate_if_due()

    @property
    def _done(self) -> int:
        return self._epoch if self.by_epoch else self._iter

    def validate_if_due(self) -> None:
        self._decide_current_val_interval()
        done = self._done
        last = self._max_epochs if self.by_epoch else self._max_iters
        due = done >= self.val_begin and (done % self.val_interval == 0 or done == last)
        if due and self.runner.val_loop is not None:
            self.save()
            self.runner.message_hub.update_info('last_validation', done)
            self.validate()

    def validate(self) -> None:
        with signals.raising_worker_deaths():
            self.runner.val_loop.run()

    def _guarded_step(self, batch: Any, requests: list[int]) -> tuple[dict[str, float], list[int]]:
        """Step, unless there is NaN or inf. Returns the logs, and `requests`' maxima over ranks."""
        model, optimizer = self.runner.model, self.runner.optim_wrapper
        if not isinstance(optimizer, AutoAmpOptimWrapper):  # it steps inside `train_step`
            logs = model.train_step(batch, optim_wrapper=optimizer)
            logs, _, agreed = self.guard.read(logs, requests, may_overflow=True)
            return logs, agreed
        self.guard.before_step()
        try:
            logs = accumulate(model, batch, optimizer, self.plan)
        except torch.cuda.OutOfMemoryError:
            if self.runner.world_size == 1:  # other ranks could not be told
                self._discard()
                self.save()
            raise
        updates = optimizer.should_update()
        logs = {**logs, **optimizer.clip()} if updates else logs
        logs, bad, agreed = self.guard.read(logs, requests, optimizer.may_overflow())
        *_, failed = agreed
        if bad or failed:
            self._discard()
            if bad:
                self.runner.logger.warning(
                    printable(self.guard.report(self._iter + 1, batch, logs))
                )
            return {}, agreed
        if updates:
            optimizer.step()
            optimizer.zero_grad()
        return logs, agreed

    def _discard(self) -> None:
        self.runner.optim_wrapper.discard()
        self.guard.restore()


@LOOPS.register_module()
class IterStepLoop(StepLoop, IterBasedTrainLoop):
    def train(self) -> None:
        if self.stop_training:
            return
        self.runner.call_hook('before_train_epoch')
        indices = samplers.endless(self.dataloader.batch_sampler, self.runner.seed)
        with closing(self.batches(islice(indices, self._iter, self._max_iters))) as batches:
            for batch in batches:
                self.runner.model.train()
                self.step(self._iter, batch)
                self.validate_if_due()
                if self.stop_training:
                    break
        self.runner.call_hook('after_train_epoch')


@LOOPS.register_module()
class EpochStepLoop(StepLoop, EpochBasedTrainLoop):
    by_epoch = True

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._max_epochs = ceil(self._max_iters / len(self.dataloader))

    def train(self) -> None:
        samplers.replay_epochs(self.dataloader.batch_sampler, self.runner.seed, self._epoch)
        while self._epoch < self._max_epochs and not self.stop_training:
            self.run_epoch()
            self.validate_if_due()

    def run_epoch(self) -> None:
        runner = self.runner
        runner.call_hook('before_train_epoch')
        runner.model.train()
        first = self._epoch * len(self.dataloader)
        indices = samplers.one_epoch(self.dataloader.batch_sampler, runner.seed, self._epoch)
        indices = islice(indices, self._iter - first, None)
        for start, end in pairwise([self._iter, *self._breaks(first), self._max_iters]):
            for hook in self.epoch_hooks:
                hook.before_train_epoch(runner)
            with closing(self.batches(islice(indices, end - start))) as batches:
                for batch in batches:
                    self.step(self._iter - first, batch)
        runner.call_hook('after_train_epoch')
        self._epoch += 1

    def _breaks(self, first: int) -> list[int]:
        """The remaining steps of this epoch at which the full-length run would begin an epoch."""
        epochs = range(self.full_epochs if self.epoch_hooks else 0)
        starts = {epoch * self._max_iters // self.full_epochs for epoch in epochs}
        return sorted(s for s in starts if self._iter < s < first + len(self.dataloader))


def step_loop_type(train_cfg: Mapping[str, Any]) -> str | None:
    """Our loop for a `train_cfg` that asks for a stock one, else None."""
    if 'type' not in train_cfg:
        return 'EpochStepLoop' if train_cfg['by_epoch'] else 'IterStepLoop'
    ours = {'EpochBasedTrainLoop': 'EpochStepLoop', 'IterBasedTrainLoop': 'IterStepLoop'}
    return ours.get(type_name(train_cfg))
