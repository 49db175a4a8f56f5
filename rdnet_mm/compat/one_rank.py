"""mmdet's losses average their normalisers over all ranks, and have no switch to stop that."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist


@contextmanager
def as_only_rank() -> Iterator[None]:
    """Hide the other ranks from code that asks whether there are any."""
    real, dist.is_initialized = dist.is_initialized, lambda: False
    try:
        yield
    finally:
        dist.is_initialized = real
