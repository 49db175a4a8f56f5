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

from rdnet_mm.compat.classes import imported_classes
from rdnet_mm.errors import UserError

#: These mix several data sets in a fixed ratio in each batch, which regrouping would break.
COMPOSING_SAMPLERS = (
    'mmdet.datasets.samplers.MultiSourceSampler',
    'mmdet.datasets.samplers.MultiDataAspectRatioBatchSampler',
)


@dataclass(frozen=True)
class BatchPlan:
    """How a step's `total` images are spread over `ranks` devices that take `limit` at once.

    `BatchPlan(total=16, limit=4, ranks=2)` gives each rank a share of 8 images, as 2 micro-batches
    of 4. `smallest` and `largest` are the micro-batch sizes, which differ if the split is uneven.
    """

    total: int
    limit: int
    ranks: int
    rank: int = 0

    def __post_init__(self) -> None:
        if self.total < self.ranks:
            raise UserError(
                f'A total batch of {self.total} is too small for {self.ranks} devices. Use fewer, '
                f'or pass `--total-batch {self.ranks * self.limit}`, which scales the '
                'learning rate.'
            )
        if self.smallest == 0:
            raise UserError(
                f'{self.total} images do not go evenly into {self.ranks} devices that take one at '
                'a time. Pass `--batch-size 2`, or a `--total-batch` that does.'
            )

    @property
    def micro_batches(self) -> int:
        """The same on every rank, since SyncBN synchronises the ranks in each forward pass."""
        return ceil(self.total / (self.ranks * self.limit))

    @property
    def smallest(self) -> int:
        return self.total // (self.ranks * self.micro_batches)

    @property
    def largest(self) -> int:
        return ceil(self.total / (self.ranks * self.micro_batches))

    @property
    def largest_share(self) -> int:
        return ceil(self.total / self.ranks)

    def share(self, step: int) -> int:
        """How many images this rank takes in `step`.

        Images go to the ranks round-robin, as in mmengine's samplers, so a step holds the same
        images whatever the number of ranks.
        """
        first = (self.rank - step * self.total) % self.ranks
        return len(range(first, self.total, self.ranks))

    def split(self, batch: Mapping[str, Any]) -> list[tuple[Any, float]]:
        """Cut this rank's collated share into micro-batches, each with the weight of its loss."""
        size = len(batch['data_samples'])
        edges = [size * i // self.micro_batches for i in range(self.micro_batches + 1)]
        return [
            # DDP averages over ranks, hence the factor.
            (_rows(batch, slice(a, b), size), (b - a) * self.ranks / self.total)
            for a, b in pairwise(edges)
        ]

    def __str__(self) -> str:
        sizes = ' or '.join(map(str, sorted({self.smallest, self.largest})))
        text = f'Total batch {self.total}: {self.ranks} device(s) × {sizes} image(s)'
        if self.micro_batches > 1:
            text += f' × {self.micro_batches} micro-batches (gradient accumulation)'
        return text


def _rows(value: Any, rows: slice, size: int) -> Any:
    """Some of the `size` samples in a collated value, which may hold several views of each."""
    if isinstance(value, Mapping):
        return {key: _rows(item, rows, size) for key, item in value.items()}
    if isinstance(value, list | tuple) and all(_is_batch(item, size) for item in value):
        return [_rows(view, rows, size) for view in value]
    return value[rows]


def _is_batch(value: Any, size: int) -> bool:
    is_sequence = isinstance(value, list | tuple) or getattr(value, 'ndim', 0) == 4
    return is_sequence and len(value) == size


@DATA_SAMPLERS.register_module()
class StepBatchSampler:
    """Regroups a config's sampler into this rank's share of each optimizer step.

    Every step has the total batch, and its images do not depend on the micro-batch size.

    Args:
        inner: The config's own batch sampler, if any. It groups the images of a share.
        drop_last: Drop an epoch's last step if it is short, instead of filling it up with the
            epoch's first images.
    """

    def __init__(
        self,
        sampler: Sampler,
        batch_size: int,
        plan: BatchPlan,
        inner: Mapping | None = None,
        drop_last: bool = False,
    ) -> None:
        self.sampler: Any = sampler
        self.plan = plan
        self.inner = inner and DATA_SAMPLERS.build(
            inner, default_args={'sampler': sampler, 'batch_size': batch_size}
        )
        for part in sampler, self.inner:
            if isinstance(part, imported_classes(*COMPOSING_SAMPLERS)):
                raise UserError(
                    f'{type(part).__name__} composes each batch itself. Set `total_batch = None`, '
                    'and leave out `--batch-size` and `--total-batch`.'
                )
        self.drop_last = drop_last or getattr(self.inner, 'drop_last', False)

    def __len__(self) -> int:
        steps = len(self.sampler) * self.plan.ranks / self.plan.total
        return int(steps) if self.drop_last else ceil(steps)

    def __iter__(self) -> Iterator[list[int]]:
        indices = chain.from_iterable(self.inner) if self.inner else iter(self.sampler)
        steps: Iterable[int] = count()
        if not isinstance(self.sampler, InfiniteSampler):
            indices, steps = cycle(list(indices)), range(len(self))
        for step in steps:
            yield list(islice(indices, self.plan.share(step)))


def loader_of_steps(loader: Mapping[str, Any], plan: BatchPlan) -> dict[str, Any]:
    """A loader's config, changed so that each batch is this rank's share of a step."""
    steps = {
        'type': 'StepBatchSampler',
        'plan': plan,
        'inner': loader.get('batch_sampler'),
        'drop_last': loader.get('drop_last', False),
    }
    return {**loader, 'batch_sampler': steps, 'batch_size': plan.largest_share, 'drop_last': False}
