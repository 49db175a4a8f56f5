"""Count the values of an array in little more memory than the array has."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

_STRIP_PIXELS = 2**20


def strips(pixels: np.ndarray) -> Iterator[slice]:
    """Slices of the first axis, each of about a million values.

    NumPy copies an array to 8 bytes a value to count it or to index with it.
    """
    rows = max(_STRIP_PIXELS * len(pixels) // max(pixels.size, 1), 1)
    return (slice(top, top + rows) for top in range(0, len(pixels), rows))


def count_values(pixels: np.ndarray) -> Counter[Any]:
    """How often each value occurs in an array of any shape and dtype. NaN is counted as 'nan'."""
    total: Counter[Any] = Counter()
    for rows in strips(pixels):
        values = pixels[rows].ravel()
        if values.dtype == np.uint8:
            tally = np.bincount(values)
            found = tally.nonzero()[0]
            counts = tally[found]
        else:
            found, counts = np.unique(values, return_counts=True)
        for value, count in zip(found.tolist(), counts.tolist(), strict=True):
            total[value if value == value else 'nan'] += count
    return total
