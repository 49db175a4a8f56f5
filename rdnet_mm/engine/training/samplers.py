"""Draw a sampler's indices so that a resume can find its place among them."""

from collections import deque
from collections.abc import Iterator
from functools import cache
from itertools import count
from typing import Any

from mmengine.dataset import DefaultSampler, InfiniteSampler

from rdnet_mm.compat.classes import imported_classes
from rdnet_mm.engine.training.loader import reseed

#: These take their order from their seed and the epoch alone. Any other sampler may carry state
#: from one epoch into the next, or draw from the global generators, which costs time to repeat.
STATELESS_SAMPLERS = (
    'torch.utils.data.SequentialSampler',
    'mmengine.dataset.DefaultSampler',
    'mmengine.dataset.InfiniteSampler',
    'mmpretrain.datasets.samplers.RepeatAugSampler',
    'mmpretrain.datasets.samplers.SequentialSampler',
    'mmdet.datasets.samplers.ClassAwareSampler',
    'mmdet.datasets.samplers.MultiDataSampler',
    'mmdet.datasets.samplers.MultiSourceSampler',
    'mmdet.datasets.samplers.TrackImgSampler',
)


def _is_stateless(batch_sampler: Any) -> bool:
    # Not `isinstance`: a subclass may add state.
    return type(getattr(batch_sampler, 'sampler', None)) in imported_classes(*STATELESS_SAMPLERS)


def _set_epoch(batch_sampler: Any, epoch: int) -> None:
    sampler = getattr(batch_sampler, 'sampler', None)
    if sampler is not None and hasattr(sampler, 'set_epoch'):
        sampler.set_epoch(epoch)


def one_epoch(batch_sampler: Any, seed: int, epoch: int) -> Iterator[list[Any]]:
    """The indices of each batch, for the epoch that the sampler has been set to."""
    if _is_stateless(batch_sampler):
        yield from batch_sampler
        return
    reseed(seed, epoch)
    for place, batch in enumerate(batch_sampler):
        yield batch
        reseed(seed, epoch, place)


def replay_epochs(batch_sampler: Any, seed: int, epochs: int) -> None:
    """Put a new sampler into the state in which `epochs` epochs would have left it."""
    if not _is_stateless(batch_sampler):
        for epoch in range(epochs):
            _set_epoch(batch_sampler, epoch)
            deque(one_epoch(batch_sampler, seed, epoch), maxlen=0)


def endless(batch_sampler: Any, seed: int) -> Iterator[list[Any]]:
    """The indices of each batch, epoch after epoch."""
    for epoch in count():
        _set_epoch(batch_sampler, epoch)
        yield from one_epoch(batch_sampler, seed, epoch)


def cache_image_sizes(batch_sampler: Any) -> None:
    """Speed up `AspectRatioBatchSampler`, which unpickles all annotations just to read a size."""
    grouping = getattr(batch_sampler, 'inner', None) or batch_sampler
    sampler: Any = getattr(grouping, 'sampler', None)
    by_aspect_ratio = imported_classes('mmdet.datasets.samplers.AspectRatioBatchSampler')
    if type(grouping) in by_aspect_ratio and type(sampler) in (DefaultSampler, InfiniteSampler):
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
