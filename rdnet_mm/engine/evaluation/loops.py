"""mmengine's validation and test loops, with a score that does not depend on the batch size."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import torch
from mmengine.dataset import default_collate, pseudo_collate
from mmengine.device import get_device
from mmengine.registry import FUNCTIONS, LOOPS
from mmengine.runner import Runner, TestLoop, ValLoop, autocast, loops

from rdnet_mm.engine.optim.wrapper import resolve_dtype
from rdnet_mm.tasks import find_task
from rdnet_mm.tasks.inference import Inference


@FUNCTIONS.register_module()
def stack_or_list(samples: Sequence[Any]) -> Any:
    """Like `default_collate`, but leaves images of mixed sizes in a list instead of failing."""
    try:
        return default_collate(samples)
    except RuntimeError:
        return pseudo_collate(samples)


def same_size_parts(batch: Any) -> Iterator[Any]:
    """Split `batch` into runs of consecutive images of the same size.

    mmseg refuses mixed sizes. The other toolboxes pad them, which changes what a model predicts.
    """
    if not isinstance(batch, Mapping) or batch.keys() != {'inputs', 'data_samples'}:
        yield batch
        return
    augmented = isinstance(batch['data_samples'][0], list | tuple)  # TTA: a list per augmentation
    variants = batch['inputs'] if augmented else [batch['inputs']]
    shapes = [[getattr(image, 'shape', None) for image in images] for images in variants]
    sizes = list(zip(*shapes, strict=True))
    if len(set(sizes)) == 1:
        yield batch
        return
    for _, run in groupby(range(len(sizes)), sizes.__getitem__):
        places = list(run)
        part = slice(places[0], places[-1] + 1)
        yield {k: [each[part] for each in v] if augmented else v[part] for k, v in batch.items()}


def predict_batch(runner: Runner, batch: Any, mode: str = 'val') -> list[Any]:
    """The batch's data samples with their predictions, from tiles if the config asks for them."""
    inference = _inference(runner)
    tiles, parts = inference.tiles(runner.cfg), same_size_parts(batch)
    return [sample for part in parts for sample in inference.step(runner.model, part, mode, tiles)]


def for_metrics(runner: Runner, samples: Sequence[Any], metrics: Sequence[Any]) -> list[Any]:
    """The samples from `predict_batch`, in a form that all of `metrics` can read."""
    return [_inference(runner).for_metrics(sample, metrics) for sample in samples]


def _inference(runner: Runner) -> Inference:
    return task.inference if (task := find_task(runner.cfg)) else Inference()


@torch.no_grad()
def _run_parts(loop: Any, mode: str, index: int, batch: Any) -> None:
    """mmengine's `run_iter`, but with one model step for each of the `same_size_parts`."""
    runner, outputs = loop.runner, []
    # mmengine would take float16, in which a model that was trained in bfloat16 may overflow.
    dtype = resolve_dtype('auto', 'cuda') if loop.fp16 and get_device() == 'cuda' else None
    runner.call_hook(f'before_{mode}_iter', batch_idx=index, data_batch=batch)
    for part in same_size_parts(batch):
        with autocast(dtype=dtype, enabled=loop.fp16):
            samples = predict_batch(runner, part, mode)
        if hasattr(loop, f'{mode}_loss'):  # since mmengine 0.10.5, a model may append its losses
            samples, _ = loops._update_losses(samples, getattr(loop, f'{mode}_loss'))
        outputs += samples
    scored = for_metrics(runner, outputs, loop.evaluator.metrics)
    loop.evaluator.process(data_samples=scored, data_batch=batch)
    runner.call_hook(f'after_{mode}_iter', batch_idx=index, data_batch=batch, outputs=outputs)


@LOOPS.register_module()
class UnpaddedValLoop(ValLoop):
    def run_iter(self, idx: int, data_batch: Any) -> None:
        _run_parts(self, 'val', idx, data_batch)


@LOOPS.register_module()
class UnpaddedTestLoop(TestLoop):
    def run_iter(self, idx: int, data_batch: Any) -> None:
        _run_parts(self, 'test', idx, data_batch)
