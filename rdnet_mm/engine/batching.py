"""Keep a recipe's total batch on any number of devices.

An iteration is always one optimizer step. Each rank loads its share of the step's images and runs
them as micro-batches, so that schedules, hooks and logs need no rescaling.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, count, cycle, islice, pairwise
from math import ceil
from typing import Any

from mmengine.dataset import InfiniteSampler
from mmengine.registry import DATA_SAMPLERS
from torch.utils.data import Sampler

from rdnet_mm.errors import UserError


@dataclass(frozen=True)
class BatchPlan:
    """How `total` images a step are spread over `ranks` devices that take `limit` at once."""

    total: int
    limit: int
    ranks: int
    rank: int = 0

    def __post_init__(self) -> None:
        if self.total < self.ranks:
            raise UserError(
                f'A total batch of {self.total} cannot feed {self.ranks} devices. Use fewer, or '
                f'pass `--total-batch {self.ranks * self.limit}`, which scales the learning rate.'
            )
        if self.smallest == 0:
            raise UserError(
                f'{self.total} images do not go evenly into {self.ranks} devices that take one at '
                'a time. Pass `--batch-size 2`, or a `--total-batch` that does.'
            )

    @property
    def micro_batches(self) -> int:
        """The same on every rank, since SyncBN makes them meet in each forward pass."""
        return ceil(self.total / (self.ranks * self.limit))

    @property
    def smallest(self) -> int:
        return self.total // (self.ranks * self.micro_batches)

    @property
    def largest(self) -> int:
        return ceil(self.total / (self.ranks * self.micro_batches))

    def share(self, step: int) -> int:
        """This rank's images in `step`. mmengine's samplers deal images out in turn, and so do
        we: each step then holds the same images whatever the number of ranks."""
        first = (self.rank - step * self.total) % self.ranks
        return len(range(first, self.total, self.ranks))

    def split(self, batch: Mapping[str, Any]) -> list[tuple[Any, float]]:
        """Cut this rank's collated share into micro-batches, each with the weight of its loss."""
        size = len(batch['data_samples'])
        edges = [size * i // self.micro_batches for i in range(self.micro_batches + 1)]
        return [
            # DDP averages over ranks, hence the factor.
            ({key: value[a:b] for key, value in batch.items()}, (b - a) * self.ranks / self.total)
            for a, b in pairwise(edges)
        ]

    def __str__(self) -> str:
        sizes = ' or '.join(map(str, sorted({self.smallest, self.largest})))
        text = f'Total batch {self.total}: {self.ranks} device(s) × {sizes} image(s)'
        if self.micro_batches > 1:
            text += f' × {self.micro_batches} passes of gradient accumulation'
        return text


@DATA_SAMPLERS.register_module()
class StepBatchSampler:
    """Regroups a config's sampler into this rank's share of each optimizer step.

    An epoch's last step is filled up from the epoch's start, so every step has the total batch.

    Args:
        inner: The config's own batch sampler, if any. Its batches become the micro-batches.
    """

    def __init__(
        self, sampler: Sampler, batch_size: int, plan: BatchPlan, inner: Mapping | None = None
    ) -> None:
        if 'MultiSource' in type(sampler).__name__:
            raise UserError(
                f'{type(sampler).__name__} composes each batch itself. Set `total_batch = None`, '
                'and leave out `--batch-size` and `--total-batch`.'
            )
        self.sampler: Any = sampler
        self.plan = plan
        self.inner = inner and DATA_SAMPLERS.build(
            inner, default_args={'sampler': sampler, 'batch_size': plan.largest}
        )

    def __len__(self) -> int:
        return ceil(len(self.sampler) * self.plan.ranks / self.plan.total)

    def __iter__(self) -> Iterator[list[int]]:
        indices = chain.from_iterable(self.inner) if self.inner else iter(self.sampler)
        steps: Iterable[int] = count()
        if not isinstance(self.sampler, InfiniteSampler):
            indices, steps = cycle(list(indices)), range(len(self))
        for step in steps:
            yield list(islice(indices, self.plan.share(step)))
