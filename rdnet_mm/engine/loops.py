"""mmengine's training loops, with a total batch and a step limit."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from math import ceil
from typing import Any

from mmengine.registry import LOOPS
from mmengine.runner import BaseLoop, EpochBasedTrainLoop, IterBasedTrainLoop
from torch import Tensor

from rdnet_mm.engine.batching import BatchPlan
from rdnet_mm.errors import UserError


class StepLoop(BaseLoop):
    """What both loops share.

    Args:
        plan: How to split each batch. Without one it runs whole, as under stock.
        max_steps: Run this many iterations in place of the config's, which `full_steps` keeps.
    """

    def __init__(
        self, plan: BatchPlan | None = None, max_steps: int | None = None, **options: Any
    ) -> None:
        super().__init__(**options)
        self.plan = plan
        self.full_steps: int = self._max_iters
        self._max_iters: int = max_steps or self.full_steps

    def step(self, batch_idx: int, batch: Any) -> None:
        self.runner.call_hook('before_train_iter', batch_idx=batch_idx, data_batch=batch)
        with _explain_batch_norm():
            outputs = self._train_on(batch)
        self.runner.call_hook(
            'after_train_iter', batch_idx=batch_idx, data_batch=batch, outputs=outputs
        )
        self._iter += 1

    def _train_on(self, batch: Any) -> Mapping[str, Tensor]:
        model, optimizer = self.runner.model, self.runner.optim_wrapper
        if self.plan is None:
            return model.train_step(batch, optim_wrapper=optimizer)
        parts = self.plan.split(batch)
        whole = sum(weight for _, weight in parts)
        means: dict[str, Any] = {}
        for number, (part, weight) in enumerate(parts, start=1):
            with optimizer.micro_batch(weight, last=number == len(parts)):
                logs = model.train_step(part, optim_wrapper=optimizer)
            for name, value in logs.items():
                means[name] = means.get(name, 0) + value.detach() * (weight / whole)
        return means


@LOOPS.register_module()
class IterStepLoop(StepLoop, IterBasedTrainLoop):
    def run_iter(self, data_batch: Any) -> None:
        self.step(self._iter, data_batch)


@LOOPS.register_module()
class EpochStepLoop(StepLoop, EpochBasedTrainLoop):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._max_epochs = ceil(self._max_iters / len(self.dataloader))

    def run_epoch(self) -> None:
        self.runner.call_hook('before_train_epoch')
        self.runner.model.train()
        for index, batch in enumerate(islice(self.dataloader, self._max_iters - self._iter)):
            self.step(index, batch)
        self.runner.call_hook('after_train_epoch')
        self._epoch += 1


def step_loop_type(train_cfg: Mapping[str, Any]) -> str | None:
    """Our loop for a `train_cfg` that asks for a stock one, else None."""
    if 'type' not in train_cfg:
        return 'EpochStepLoop' if train_cfg['by_epoch'] else 'IterStepLoop'
    ours = {'EpochBasedTrainLoop': 'EpochStepLoop', 'IterBasedTrainLoop': 'IterStepLoop'}
    return ours.get(train_cfg['type'])


@contextmanager
def _explain_batch_norm() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if 'more than 1 value per channel' not in str(error):
            raise
        raise UserError(
            'This model cannot train on one image at a time: it applies BatchNorm to features '
            'pooled to 1×1, and one value has no variance. Accumulation does not help.\n'
            'Pass `--batch-size 2` or more with an even total batch, or use two devices with '
            'SyncBN. To save memory instead, add `--cfg-options model.backbone.with_cp=True`.'
        ) from error
