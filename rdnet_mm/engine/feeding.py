"""Feed training from any step, with each sample's randomness fixed by its place in the run.

Nothing random is carried from one sample or step to the next, so a resume has no state to restore
and loads no past batch, whatever the number of workers.
"""

import random
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from mmengine.dataset import DefaultSampler, InfiniteSampler
from torch.utils.data import DataLoader

from rdnet_mm.engine.audit import leaves
from rdnet_mm.engine.signals import Shielded

#: The options of a data loader that concern its workers.
WORKER_OPTIONS = ('num_workers', 'prefetch_factor', 'persistent_workers', 'timeout')


def reseed(*key: int) -> None:
    """Seed Python's, NumPy's and torch's CPU generator. The hash of integers never changes."""
    seed = hash(key) % 2**32
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


class _Seeded:
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getitem__(self, ticket: tuple[Any, tuple[int, ...]]) -> Any:
        index, key = ticket
        reseed(*key)
        return self.dataset[index]


def feed(
    loader: DataLoader,
    indices: Iterable[Iterable[Any]],
    first_step: int,
    key: tuple[int, ...],
    workers: Mapping[str, Any],
) -> Iterator[Any]:
    """`loader`'s batches for `indices`, which are those of `first_step` and on."""
    tickets: Any = (
        [(index, (*key, step, place)) for place, index in enumerate(batch)]
        for step, batch in enumerate(indices, start=first_step)
    )
    dataset: Any = _Seeded(loader.dataset)
    options = {name: value for name, value in workers.items() if name != 'persistent_workers'}
    yield from DataLoader(
        dataset,
        batch_sampler=tickets,
        collate_fn=loader.collate_fn,
        pin_memory=loader.pin_memory,
        worker_init_fn=Shielded(loader.worker_init_fn),
        **options,
    )


def endless(batch_sampler: Any, skip: int) -> Iterator[list[Any]]:
    """The batches' indices, pass after pass, less the first `skip`."""

    sampler: Any = getattr(batch_sampler, 'sampler', None)

    def passes() -> Iterator[list[Any]]:
        for number in count():
            if hasattr(sampler, 'set_epoch'):
                sampler.set_epoch(number)
            yield from batch_sampler

    return islice(passes(), skip, None)


def remember_sizes(batch_sampler: Any) -> None:
    """`AspectRatioBatchSampler` unpickles an image's annotations each time that it comes up."""
    grouping = getattr(batch_sampler, 'inner', None) or batch_sampler
    sampler: Any = getattr(grouping, 'sampler', None)
    if type(grouping).__name__ == 'AspectRatioBatchSampler' and type(sampler) in (
        DefaultSampler,
        InfiniteSampler,
    ):
        sampler.dataset = _Sizes(sampler.dataset)


class _Sizes:
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.get_data_info = cache(self._size)

    def __len__(self) -> int:
        return len(self.dataset)

    def _size(self, index: int) -> dict[str, int]:
        info = self.dataset.get_data_info(index)
        return {'width': info['width'], 'height': info['height']}


def stateful_parts(dataset: Any, model: Any) -> list[str]:
    """The augmentations that remember earlier samples, and so cannot resume exactly."""
    owners = [dataset, *leaves(dataset)]
    steps = [step for d in owners for step in getattr(getattr(d, 'pipeline', 0), 'transforms', ())]
    generators = random.Random, np.random.Generator, np.random.RandomState
    names = [
        type(part).__name__
        for part in [*steps, *model.modules()]
        if any(
            name in ('results_cache', '_input_size') or isinstance(value, generators)
            for name, value in getattr(part, '__dict__', {}).items()
        )
    ]
    return list(dict.fromkeys(names))
