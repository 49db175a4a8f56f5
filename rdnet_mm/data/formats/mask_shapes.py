"""Measure the shapes in a mask: the size of its regions, and whether its edges are blended."""

from math import ceil, sqrt

import numpy as np

from rdnet_mm.data.formats.masks import IGNORE, codes_of

_MOST_PIXELS = 2**21
_MOST_LINES = 128
#: A run of equal pixels that is longer than this is the inside of a region.
_LONGEST_BLEND = 3
_FEWEST_BLENDS = 16


def thinning_step(pixels: np.ndarray) -> int:
    """The stride at which a mask is small enough to measure quickly."""
    return ceil(sqrt(pixels.shape[0] * pixels.shape[1] / _MOST_PIXELS))


def region_sizes(labels: np.ndarray, step: int) -> list[tuple[float, float]]:
    """(height, width) of each connected region of all but the commonest class.

    Args:
        labels: (H, W) uint8, every `step`-th pixel of every `step`-th row of a mask.
    """
    import cv2

    areas = np.bincount(labels.ravel(), minlength=IGNORE)[:IGNORE]
    areas[areas.argmax()] = 0
    sizes = []
    for label in areas.nonzero()[0]:
        stats = np.asarray(cv2.connectedComponentsWithStats((labels == label).view(np.uint8))[2])
        boxes = stats[1:, [cv2.CC_STAT_HEIGHT, cv2.CC_STAT_WIDTH]] * float(step)
        sizes += [(height, width) for height, width in boxes.tolist()]
    return sizes


def has_blended_edges(pixels: np.ndarray) -> bool:
    """Whether `Mask.pixels` were interpolated, as by a bilinear resize.

    Interpolation puts a ramp through the values in between on most edges, whichever two classes
    meet there. A thin class can lie on such an edge too, but always with the same value.
    """
    lines = (
        codes_of(np.ascontiguousarray(view[:: ceil(len(view) / _MOST_LINES)]))
        for view in (pixels, pixels.swapaxes(0, 1))
    )
    rows, columns = map(_edges, lines)
    ends, ramp_values = np.concatenate([rows[0], columns[0]]), np.r_[rows[1], columns[1]]
    is_ramp = ~np.isnan(ramp_values)
    if is_ramp.sum() < max(_FEWEST_BLENDS, 0.4 * len(ends)):
        return False
    pairs = np.unique(ends, axis=0, return_inverse=True)[1].ravel()
    edges, ramps = np.bincount(pairs), np.bincount(pairs, is_ramp)
    has_sharp_pair = ((edges > 0.2 * len(ends)) & (ramps == 0)).any()
    counts = np.unique(ramp_values[is_ramp], return_counts=True)[1]
    return bool(not has_sharp_pair and counts.max() < 0.8 * counts.sum())


def _edges(lines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The edges along (N, W) lines between two regions whose values leave room for a third.

    Returns:
        (E, 2) the lower and the higher value, and (E,) a value on the ramp, or NaN for no ramp.
    """
    is_first = np.ones(lines.shape, bool)
    is_first[:, 1:] = lines[:, 1:] != lines[:, :-1]
    starts = np.flatnonzero(is_first)
    values, line = lines.ravel()[starts].astype(np.float64), starts // lines.shape[1]
    values[~np.isfinite(values) | (np.abs(values) > 2**32)] = (
        0  # no-data, which nothing blends with
    )
    regions = np.flatnonzero(np.diff(starts, append=lines.size) > _LONGEST_BLEND)
    before, after = regions[:-1], regions[1:]
    ends = np.sort(np.stack([values[before], values[after]], axis=1), axis=1)
    height = ends[:, 1] - ends[:, 0]
    has_room = (height > 1) | ((height > 0) & (ends % 1 != 0).any(axis=1))
    # A ramp climbs little more than its height. Bicubic interpolation overshoots a little.
    climbed = np.abs(np.diff(values, prepend=0)).cumsum()
    middle = values[(before + after) // 2]
    is_between = (ends[:, 0] < middle) & (middle < ends[:, 1])
    is_ramp = is_between & (climbed[after] - climbed[before] <= 1.5 * height)
    is_edge = (line[before] == line[after]) & (has_room | is_ramp)
    return ends[is_edge], np.where(is_ramp, middle, np.nan)[is_edge]
