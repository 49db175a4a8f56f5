"""Load training batches from any step, with each sample's randomness fixed by its place in the run.

Nothing random is carried from one sample or step to the next, so a resume has no state to restore
and loads no past batch, whatever the number of workers.
"""

import os
from collections.abc import Callable, Generator, Iterable, Iterator
from time import monotonic
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, Dataset

from rdnet_mm.data.randomness import reseed
from rdnet_mm.engine.error_messages import use_safe_loading
from rdnet_mm.engine.training.signals import Shielded, raising_worker_deaths

#: Each worker holds whole batches in shared memory, and more than this seldom help.
MAX_WORKERS = 16

# Not `in_order`: batches that overtake each other would make a resume inexact.
_OPTIONS = (
    *('num_workers', 'prefetch_factor', 'multiprocessing_context', 'timeout', 'generator'),
    *('collate_fn', 'pin_memory', 'pin_memory_device'),
)

Ticket = tuple[Any, tuple[int, ...]]  # a sample's index, and the key of its randomness


def workers_for_cores() -> int:
    """A data worker for each of this rank's cores, except the one that drives the GPU."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, 'sched_getaffinity') else os.cpu_count()
    # torchrun's ranks share the cores. Slurm gives each rank its own.
    own = (cores or 1) // int(os.environ.get('LOCAL_WORLD_SIZE', 1))
    return min(max(own - 1, 1), MAX_WORKERS)


class TrainLoader(DataLoader):
    """Takes over a stock loader, with all its options, and loads any batches that it is asked for.

    As in torch, `_iterator` holds the workers. The toolboxes' hooks set it to None after they
    change the pipeline, and new workers then start.

    Args:
        key: With the step and the place in the batch, this seeds each sample.
        check: Called on each sample, in the worker that loaded it.
    """

    _iterator: Any

    def __init__(
        self, stock: DataLoader, key: tuple[int, ...], check: Callable[[Any], None] | None = None
    ) -> None:
        vars(self).update(vars(stock))
        self._iterator = None
        self.key, self.check = key, check
        #: The seconds that have been spent waiting for batches.
        self.waited = 0.0

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        """One epoch for a hook, in new workers, so that the training loop is not disturbed."""
        yield from self._workers(_tickets(self.batch_sampler or (), self.key, 0))

    def load(self, indices: Iterable[Iterable[Any]], first_step: int) -> Generator[Any, None, None]:
        """The batches for `indices`, which lists the samples of `first_step` and later steps."""
        if self._iterator is None:
            self._iterator = self._workers(_Pending(), persistent_workers=self.num_workers > 0)
        self._iterator.batch_sampler.tickets = _tickets(indices, self.key, first_step)
        batches = iter(self._iterator)
        while (batch := self._wait_for(batches)) is not None:
            yield batch
        if not self.persistent_workers:
            self.stop_workers()

    def samples(self, indices: Iterable[int]) -> Iterator[Any]:
        """Single samples, loaded in new workers so that a caching pipeline is left unchanged."""
        tickets = _tickets(([index] for index in indices), self.key, 0)
        options = {'collate_fn': list, 'num_workers': self.num_workers or 1, 'pin_memory': False}
        return (sample for (sample,) in self._workers(tickets, **options))

    def with_batches(self, sampler: Any, batch_size: int, key: int) -> 'TrainLoader':
        """A loader of the same data with another sampler. `key` seeds its augmentations."""
        other = TrainLoader(self, (*self.key, key), self.check)
        batches = BatchSampler(sampler, batch_size, drop_last=False)
        vars(other).update(sampler=sampler, batch_size=batch_size, batch_sampler=batches)
        return other

    def stop_workers(self) -> None:
        if (running := getattr(self._iterator, '_iterator', None)) is not None:
            running._shutdown_workers()  # now, even if a traceback still refers to them
        self._iterator = None

    def _wait_for(self, batches: Iterator[Any]) -> Any:
        start = monotonic()
        with raising_worker_deaths():
            batch = next(batches, None)
        self.waited += monotonic() - start
        return batch

    def _workers(self, tickets: Any, **changes: Any) -> DataLoader:
        use_safe_loading(self.dataset)  # a hook may have brought in a new pipeline
        options = {name: getattr(self, name) for name in _OPTIONS} | changes
        options['worker_init_fn'] = Shielded(self.worker_init_fn)
        return DataLoader(_Seeded(self.dataset, self.check), batch_sampler=tickets, **options)


def _tickets(
    indices: Iterable[Iterable[Any]], key: tuple[int, ...], first_step: int
) -> Iterator[list[Ticket]]:
    for step, batch in enumerate(indices, start=first_step):
        yield [(index, (*key, step, place)) for place, index in enumerate(batch)]


class _Pending:
    """A refillable batch sampler, since a `DataLoader` does not allow replacing its own."""

    tickets: Iterator[list[Ticket]]

    def __iter__(self) -> Iterator[list[Ticket]]:
        return self.tickets


class _Seeded(Dataset):
    def __init__(self, dataset: Any, check: Callable[[Any], None] | None) -> None:
        self.dataset, self.check = dataset, check

    def __getitem__(self, ticket: Ticket) -> Any:
        index, key = ticket
        reseed(*key)
        sample = self.dataset[index]
        if self.check:
            self.check(sample)
        return sample
