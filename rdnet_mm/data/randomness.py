"""Seed the global random generators, and put them back afterwards."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def reseed(*key: int) -> None:
    """Seed Python's, NumPy's and torch's CPU generator. Integers hash alike in every process."""
    seed = hash(key) % 2**32
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


@contextmanager
def generators_restored(gpu: bool) -> Iterator[None]:
    """Undo all that the block draws from those generators, and with `gpu` from this GPU's."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([torch.cuda.current_device()] if gpu else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
