"""mmengine's training loops, with a total batch, an exact resume, and a guard on every step."""

import time
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from itertools import islice
from math import ceil
from signal import Signals
from typing import Any

import torch
from mmengine.dist import barrier
from mmengine.registry import LOOPS
from mmengine.runner import BaseLoop, EpochBasedTrainLoop, IterBasedTrainLoop

from rdnet_mm.engine import feeding
from rdnet_mm.engine.batching import BatchPlan
from rdnet_mm.engine.configs import type_name
from rdnet_mm.engine.guard import StepGuard
from rdnet_mm.engine.optim_wrapper import AutoAmpOptimWrapper
from rdnet_mm.engine.saving import SafeCheckpointHook, checkpoint_hook
from rdnet_mm.engine.signals import Shielded, Stopped, StopRequest
from rdnet_mm.errors import UserError


class StepLoop(BaseLoop):
    """What both loops share. `dataloader` describes the batches, and `feeding` loads them.

    Args:
        plan: How to split each batch. Without one it runs whole, as under stock.
        max_steps: Run this many iterations in place of the config's, which `full_steps` keeps.
    """

    by_epoch = False

    def __init__(
        self,
        dataloader: Mapping[str, Any],
        plan: BatchPlan | None = None,
        max_steps: int | None = None,
        **options: Any,
    ) -> None:
        self.workers = {k: v for k, v in dataloader.items() if k in feeding.WORKER_OPTIONS}
        idle = {key: value for key, value in dataloader.items() if key not in self.workers}
        super().__init__(dataloader={**idle, 'num_workers': 0}, **options)
        if not len(self.dataloader):
            raise UserError('The training set gives no batch. `rdnet-mm check CONFIG` may say why.')
        feeding.remember_sizes(self.dataloader.batch_sampler)
        self.plan = plan
        self.full_steps: int = self._max_iters
        self._max_iters: int = max_steps or self.full_steps
        self.stop_request = StopRequest()

    def run(self) -> Any:
        runner = self.runner
        self.guard = StepGuard(runner.model)
        self.saver: SafeCheckpointHook | None = checkpoint_hook(runner)
        if runner.val_loop is not None:
            loader = runner.val_dataloader
            loader.worker_init_fn = Shielded(loader.worker_init_fn)
        # An epoch's last step may have been saved before the hooks that end the epoch.
        finished = self._iter >= self._max_iters and self._epoch >= self._max_epochs * self.by_epoch
        with self.stop_request:
            runner.call_hook('before_train')
            if not finished:
                self.validate_if_owed()
                self.train()
            elif runner.val_loop is not None:  # the stop may have come before the last validation
                runner.val_loop.run()
            runner.call_hook('after_train')
        return runner.model

    def train(self) -> None:
        raise NotImplementedError

    def batches(self, indices: Iterable[Iterable[Any]]) -> Generator[Any, None, None]:
        key = self.runner.seed, self.runner.rank
        try:
            yield from feeding.feed(self.dataloader, indices, self._iter, key, self.workers)
        except Exception:
            if self.saver and self._iter:  # the last step is whole, so a bad file need cost nothing
                self.saver.save_interim(self.runner)
            raise

    def step(self, batch_idx: int, batch: Any) -> None:
        runner = self.runner
        feeding.reseed(runner.seed, runner.rank, self._iter)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(torch.initial_seed())
        runner.call_hook('before_train_iter', batch_idx=batch_idx, data_batch=batch)
        overdue = bool(self.saver and time.monotonic() > self.saver.next_interim)
        logs, (stop, save) = self._guarded(batch, [self.stop_request.number, overdue])
        outputs = {name: torch.tensor(value, dtype=torch.float64) for name, value in logs.items()}
        runner.call_hook('after_train_iter', batch_idx=batch_idx, data_batch=batch, outputs=outputs)
        self._iter += 1
        # Stock accumulation holds gradients between iterations, which no checkpoint has.
        if self._iter % getattr(runner.optim_wrapper, '_accumulative_counts', 1):
            return
        if (stop or save) and self.saver:
            self.saver.save_interim(runner)
        if stop:
            barrier()
            self.stop(stop)

    def stop(self, number: int) -> None:
        self.runner.logger.info(
            f'Stopped by {Signals(number).name} after step {self._iter}. `--resume` goes on.'
        )
        raise Stopped(number)

    def validate_if_owed(self) -> None:
        """Run the validation that a resumed checkpoint was saved just ahead of."""
        between = not self.by_epoch or self._iter == self._epoch * len(self.dataloader)
        if (
            self._iter
            and between
            and self.runner.message_hub.get_info('last_validation') != self._done
        ):
            self.validate_if_due()

    @property
    def _done(self) -> int:
        return self._epoch if self.by_epoch else self._iter

    def validate_if_due(self) -> None:
        self._decide_current_val_interval()
        done, last = self._done, self._max_epochs if self.by_epoch else self._max_iters
        due = done >= self.val_begin and (done % self.val_interval == 0 or done == last)
        if due and self.runner.val_loop is not None:
            if self.saver:
                self.saver.save_interim(self.runner)
            self.runner.message_hub.update_info('last_validation', done)
            self.runner.val_loop.run()

    def _guarded(self, batch: Any, requests: list[int]) -> tuple[dict[str, float], list[int]]:
        optimizer = self.runner.optim_wrapper
        if not isinstance(optimizer, AutoAmpOptimWrapper):  # it steps inside `train_step`
            logs = self.runner.model.train_step(batch, optim_wrapper=optimizer)
            logs, _, agreed = self.guard.read(logs, requests, may_overflow=True)
            return logs, agreed
        self.guard.before_step()
        logs = self._backward(batch, optimizer)
        logs, bad, agreed = self.guard.read(logs, requests, optimizer.may_overflow())
        if bad:
            optimizer.zero_grad()
            self.runner.logger.warning(self.guard.undo(self._iter + 1, batch, logs))
            return {}, agreed
        if optimizer.should_update():
            optimizer.step()
            optimizer.zero_grad()
        return logs, agreed

    def _backward(self, batch: Any, optimizer: AutoAmpOptimWrapper) -> dict[str, Any]:
        """Accumulate the batch's gradients, and return the means of what the model logs."""
        parts = self.plan.split(batch) if self.plan else [(batch, 1.0)]
        whole = sum(weight for _, weight in parts)
        means: dict[str, Any] = {}
        for number, (part, weight) in enumerate(parts, start=1):
            with optimizer.micro_batch(weight, last=number == len(parts)):
                logs = self.runner.model.train_step(part, optim_wrapper=optimizer)
            for name, value in logs.items():
                means[name] = means.get(name, 0) + torch.as_tensor(value).detach() * weight / whole
        return means


@LOOPS.register_module()
class IterStepLoop(StepLoop, IterBasedTrainLoop):
    def train(self) -> None:
        self.runner.call_hook('before_train_epoch')
        indices = feeding.endless(self.dataloader.batch_sampler, skip=self._iter)
        with closing(self.batches(islice(indices, self._max_iters - self._iter))) as batches:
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
        while self._epoch < self._max_epochs and not self.stop_training:
            self.run_epoch()
            self.validate_if_due()

    def run_epoch(self) -> None:
        self.runner.call_hook('before_train_epoch')
        self.runner.model.train()
        first = self._epoch * len(self.dataloader)
        indices = islice(self.dataloader.batch_sampler, self._iter - first, self._max_iters - first)
        with closing(self.batches(indices)) as batches:
            for batch in batches:
                self.step(self._iter - first, batch)
        self.runner.call_hook('after_train_epoch')
        self._epoch += 1


def step_loop_type(train_cfg: Mapping[str, Any]) -> str | None:
    """Our loop for a `train_cfg` that asks for a stock one, else None."""
    if 'type' not in train_cfg:
        return 'EpochStepLoop' if train_cfg['by_epoch'] else 'IterStepLoop'
    return {'EpochBasedTrainLoop': 'EpochStepLoop', 'IterBasedTrainLoop': 'IterStepLoop'}.get(
        type_name(train_cfg)
    )
