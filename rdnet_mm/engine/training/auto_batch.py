"""Find how many images a GPU can train on at once.

The search measures a small batch and extrapolates, so it need not run out of memory to find the
limit. That matters on several ranks, where one that fails would leave the others waiting for it.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from math import inf
from typing import Any

import torch
from mmengine.dist import all_gather_object
from mmengine.runner import Runner
from torch import nn

from rdnet_mm.data.randomness import generators_restored
from rdnet_mm.engine.training.accumulation import augments_batches
from rdnet_mm.engine.training.batching import BatchPlan
from rdnet_mm.models.wrapped import unwrapped
from rdnet_mm.tasks.heaviest_sample import heaviest_sample, input_size, take_largest_sizes

#: The fraction of the free memory to fill. The rest is for fragmentation and cuDNN's workspaces.
FILL = 0.85


def is_automatic(cfg: Mapping[str, Any], setting: str) -> bool:
    """Whether `auto_loader` leaves a setting of the training loader to the runner.

    `auto_loader = dict(batch_size=4)` does so only while the loader's `batch_size` is still 4, so a
    config that inherits both and sets `batch_size=2` gets 2.
    """
    defaults, loader = cfg.get('auto_loader') or {}, cfg.get('train_dataloader')
    return (
        setting in defaults
        and isinstance(loader, Mapping)
        and (loader.get(setting) == defaults[setting])
    )


def largest_batch(runner: Runner) -> int:
    """The largest micro-batch that fits on every rank, up to a rank's share of the total batch."""
    plan, model = runner.train_loop.plan, unwrapped(runner.model)
    if plan.largest_share == 1:
        return 1
    runner.message_hub.update_info('iter', runner.iter)  # some augmentations read it
    with _restored_afterwards(model):
        sample = heaviest_sample(runner.train_dataloader, runner.cfg.get('model'))
        take_largest_sizes(model)
        size = _search(runner, sample, plan)
        if getattr(runner.model, 'find_unused_parameters', False):
            # DDP remembers which parameters were used until it next reduces the gradients, and
            # would expect a gradient for each of them from the first step.
            _peak_memory(runner, sample, min(size, 2), synchronise=True)
    return size


def _search(runner: Runner, sample: Mapping[str, Any], plan: BatchPlan) -> int:
    size, safe = 2, 1  # BatchNorm may need two images
    _peak_memory(runner, sample, size)  # kernels are checked and loaded at their first use
    budget = _budget(unwrapped(runner.model), sample, plan.largest_share)
    while True:
        peak = _peak_memory(runner, sample, size)
        fits = int(size * budget / max(peak, 1))
        peaks, all_fits = zip(*all_gather_object((peak, fits)), strict=True)
        if inf in peaks:
            return safe
        # Only part of the peak grows with the batch, so scaling all of it errs on the
        # safe side. The estimate improves as the measured batch grows.
        safe, size = size, replace(plan, limit=max(min(all_fits), size)).largest
        if size <= safe or size == plan.largest_share:
            return size


def _budget(model: nn.Module, sample: Mapping[str, Any], share: int) -> float:
    """The bytes that a micro-batch may take."""
    torch.cuda.empty_cache()
    # Still to come are Adam's two moments, and the gradients of earlier micro-batches.
    later = 3 * sum(p.nbytes for p in model.parameters() if p.requires_grad)
    if augments_batches(model):  # the rank's whole batch stays on the device, in float32
        later += 4 * share * input_size(sample)
    return FILL * torch.cuda.mem_get_info()[0] - later


def _peak_memory(runner: Runner, sample: Any, size: int, synchronise: bool = False) -> float:
    """The bytes that the forward and backward pass take for `size` copies of `sample`."""
    optimizer = runner.optim_wrapper
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    try:
        with optimizer.micro_batch(1.0, last=synchronise):
            batch = runner.train_dataloader.collate_fn([sample] * size)
            runner.model.train_step(batch, optim_wrapper=optimizer)
    except torch.cuda.OutOfMemoryError:
        return inf
    finally:
        runner.model.zero_grad()
    return torch.cuda.max_memory_allocated() - before


@contextmanager
def _restored_afterwards(model: nn.Module) -> Iterator[None]:
    """Put `model` in training mode, then restore its tensors, its attributes and the generators."""
    tensors = *model.parameters(), *model.buffers()
    copies = [tensor.detach().to('cpu', copy=True) for tensor in tensors]
    tables = [table for module in model.modules() for table in (vars(module), module._buffers)]
    contents = [dict(table) for table in tables]
    # cuDNN's search for the fastest algorithm takes all the memory that it can get.
    benchmark, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    try:
        with generators_restored(gpu=True):
            model.train()
            yield
    finally:
        torch.backends.cudnn.benchmark = benchmark
        for table, content in zip(tables, contents, strict=True):
            table.clear()
            table.update(content)
        with torch.no_grad():
            for tensor, saved in zip(tensors, copies, strict=True):
                tensor.copy_(saved)
        torch.cuda.empty_cache()
