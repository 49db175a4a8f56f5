"""Cover an image with overlapping tiles, and average a segmentor's logits over them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from rdnet_mm.errors import UserError

#: (height, width)
Shape = tuple[int, int]
#: The factors by which the height and the width are resized.
Zoom = tuple[float, float]
#: The rows and the columns of a part of an image.
Window = tuple[slice, slice]
#: Parts of an image, each with its (h, w, classes) logits.
Pieces = Iterator[tuple[Window, Any]]

#: The most logits in one strip: 1 GB in float32.
STRIP_LIMIT = 2**28


@dataclass(frozen=True)
class Tiles:
    """mmseg's sliding window. The last tile of a row or column moves back to end at the edge."""

    crop_size: Shape
    stride: Shape

    def __post_init__(self) -> None:
        if not all(0 < step <= side for side, step in zip(*vars(self).values(), strict=True)):
            raise UserError(
                f'Tiles of {self.crop_size} cannot cover an image with a stride of {self.stride}. '
                'The stride must be positive, and no larger than `crop_size`.'
            )

    @classmethod
    def read(cls, settings: Any) -> 'Tiles':
        """From a config's `crop_size` and `stride`, each a number or (height, width)."""
        try:
            sizes = (np.broadcast_to(settings[key], 2) for key in ('crop_size', 'stride'))
            crop_size, stride = ((int(height), int(width)) for height, width in sizes)
        except (KeyError, TypeError, ValueError) as error:
            given = dict(settings) if isinstance(settings, Mapping) else settings
            raise UserError(
                f'The tiles in `model.test_cfg` are {given!r}. Give them as '
                '`crop_size=(height, width), stride=(height, width)`.'
            ) from error
        return cls(crop_size, stride)

    @classmethod
    def overlapping(cls, crop_size: Shape) -> 'Tiles':
        """Tiles that overlap by a third, as mmseg's usually do."""
        height, width = crop_size
        return cls(crop_size, (max(height * 2 // 3, 1), max(width * 2 // 3, 1)))

    def before_zoom(self, zoom: Zoom) -> 'Tiles':
        """The tiles that become these when they are resized by `zoom`."""
        back = 1 / zoom[0], 1 / zoom[1]
        return Tiles(zoomed(self.crop_size, back), zoomed(self.stride, back))

    def spans(self, shape: Shape) -> tuple[list[slice], list[slice]]:
        """The tiles' rows, and their columns."""
        rows, columns = map(_spans, shape, self.crop_size, self.stride)
        return rows, columns

    def windows(self, shape: Shape) -> list[Window]:
        """Every tile, row by row."""
        return list(product(*self.spans(shape)))


def _spans(length: int, crop: int, stride: int) -> list[slice]:
    last = max(length - crop, 0)
    return [slice(start, start + min(crop, length)) for start in (*range(0, last, stride), last)]


def whole(shape: Shape) -> Window:
    return slice(0, shape[0]), slice(0, shape[1])


def shape_of(window: Window) -> Shape:
    rows, columns = window
    return rows.stop - rows.start, columns.stop - columns.start


def zoomed(shape: Shape, zoom: Zoom) -> Shape:
    return max(round(shape[0] * zoom[0]), 1), max(round(shape[1] * zoom[1]), 1)


def chunks(length: int, size: int, limit: int = 2**22) -> list[slice]:
    """Split `length` rows of `size` values into parts that have at most `limit` values."""
    step = max(limit // max(size, 1), 1)
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def average_logits(
    tiles: Tiles,
    shape: Shape,
    classes: int,
    logits_of: Callable[[Window], Any],
    zeros: Callable[[tuple[int, ...]], Any] = lambda shape: np.zeros(shape, np.float32),
) -> Pieces:
    """Each pixel's mean logits over the tiles that cover it, given as soon as they are complete.

    Only one row of tiles is held at a time. If even that is too large, the image is done in
    panels from left to right, and a tile that lies in two panels is run twice.

    Args:
        logits_of: A tile's (h, w, classes) logits.
        zeros: Makes an array of the kind that `logits_of` gives, such as a tensor on a GPU.
    """
    row_spans, column_spans = tiles.spans(shape)
    height, width = shape_of((row_spans[0], column_spans[0]))
    ends = [*(rows.start for rows in row_spans[1:]), shape[0]]
    limit = max(STRIP_LIMIT, 2 * height * width * classes)
    panels = chunks(shape[1], height * classes, limit)
    strips = [zeros((height, panels[0].stop, depth)) for depth in (classes, 1)]
    for panel in panels:
        total, visits = (strip[:, : panel.stop - panel.start] for strip in strips)
        for rows, end in zip(row_spans, ends, strict=True):
            for columns in column_spans:
                left, right = max(columns.start, panel.start), min(columns.stop, panel.stop)
                if left < right:
                    place = slice(left - panel.start, right - panel.start)
                    wanted = slice(left - columns.start, right - columns.start)
                    total[:, place] += logits_of((rows, columns))[:, wanted]
                    visits[:, place] += 1
            done = end - rows.start
            for part in chunks(done, total.shape[1] * classes, 2**24):
                finished = slice(rows.start + part.start, rows.start + part.stop)
                yield (finished, panel), total[part] / visits[part]
            _scroll(total, done)
            _scroll(visits, done)


def _scroll(strip: Any, rows: int) -> None:
    """Move a strip's contents up in place, and fill its end with zeros."""
    kept = len(strip) - rows
    for part in chunks(kept, 1, rows):  # a part must not overlap its source
        strip[part] = strip[part.start + rows : part.stop + rows]
    strip[kept:] = 0


def label_type(classes: int) -> np.dtype[Any]:
    """The smallest integer type that holds every label."""
    return np.min_scalar_type(max(classes - 1, 0))
