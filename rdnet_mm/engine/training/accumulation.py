"""Run one rank's share of a step as micro-batches, and accumulate their gradients."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from rdnet_mm.engine.optim.wrapper import AutoAmpOptimWrapper
from rdnet_mm.engine.training.batching import BatchPlan
from rdnet_mm.models.wrapped import unwrapped


def augments_batches(model: nn.Module) -> bool:
    """Whether the model's preprocessor treats images together, as Mixup and CutMix do."""
    preprocessor = getattr(unwrapped(model), 'data_preprocessor', None)
    return bool(getattr(preprocessor, 'batch_augments', None))


def accumulate(
    model: Any, batch: Any, optimizer: AutoAmpOptimWrapper, plan: BatchPlan | None
) -> dict[str, Any]:
    """Add the batch's gradients to the parameters', and return the means of what the model logs."""
    if plan is None:
        with optimizer.micro_batch(1.0, last=True):
            return model.train_step(batch, optim_wrapper=optimizer)
    # Mixup and the like run before the split, so that the micro-batch size does not affect them.
    preprocess_first = plan.micro_batches > 1 and augments_batches(model)
    if preprocess_first:
        preprocessor = unwrapped(model).data_preprocessor
        batch = preprocessor(batch, True)
    parts = plan.split(batch)
    logs = []
    with _bypassed(preprocessor) if preprocess_first else nullcontext():
        for number, (part, weight) in enumerate(parts, start=1):
            with optimizer.micro_batch(weight, last=number == len(parts)):
                logs.append(model.train_step(part, optim_wrapper=optimizer))
    return logs[0] if len(logs) == 1 else _weighted_means(logs, [weight for _, weight in parts])


@contextmanager
def _bypassed(preprocessor: nn.Module) -> Iterator[None]:
    """Make `preprocessor` a no-op. It cannot be removed, since models read its attributes."""
    vars(preprocessor)['forward'] = lambda data, training=False: data
    try:
        yield
    finally:
        del vars(preprocessor)['forward']


@torch.no_grad()
def _weighted_means(logs: list[Mapping[str, Any]], weights: list[float]) -> dict[str, Tensor]:
    means: dict[str, Tensor] = {}
    for entries, weight in zip(logs, weights, strict=True):
        values = [torch.as_tensor(value).float() for value in entries.values()]
        shares = torch._foreach_mul(values, weight / sum(weights))
        for name, share in zip(entries, shares, strict=True):
            means[name] = means[name] + share if name in means else share
    return means
