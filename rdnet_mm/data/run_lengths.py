"""Instance masks as run lengths, whose size depends on an object's outline and not on its image."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import ceil, floor
from typing import Any

import numpy as np

from rdnet_mm.data.tiles import Shape, Window, chunks, whole

#: The most pixels that the masks of one image take as a (K, H, W) array before we avoid one.
DENSE_LIMIT = 2**26


@dataclass(frozen=True, eq=False)
class Mask:
    """One object's pixels, as runs down the image's columns, which is COCO's order.

    Attributes:
        runs: (N, 3) sorted rows of x, top and bottom, with the bottom excluded. No two runs touch.
    """

    runs: np.ndarray

    @classmethod
    def of(cls, pixels: np.ndarray) -> 'Mask':
        """The mask of (H, W) booleans."""
        (rows,) = np.nonzero(pixels.any(axis=1))
        top, bottom = (rows[0], rows[-1] + 1) if len(rows) else (0, 0)
        (columns,) = np.nonzero(pixels[top:bottom].any(axis=0))
        framed = np.zeros((len(columns), bottom - top + 2), bool)
        framed[:, 1:-1] = pixels[top:bottom].T[columns]
        x, y = np.diff(framed).nonzero()
        return cls(np.stack([columns[x[::2]], y[::2] + top, y[1::2] + top], 1).astype(np.int32))

    @classmethod
    def pasted(cls, grid: np.ndarray, box: Sequence[float], shape: Shape, cutoff: float) -> 'Mask':
        """Where a `grid` of probabilities, stretched over `box` as mmdet does, reaches `cutoff`."""
        top, rows = _bilinear_weights(box[1], box[3], shape[0], grid.shape[0])
        left, columns = _bilinear_weights(box[0], box[2], shape[1], grid.shape[1])
        tall = rows @ grid
        parts = (
            cls.of(tall @ columns[part].T >= cutoff).moved(left + part.start, top).runs
            for part in chunks(len(columns), len(rows))
        )
        return cls(np.concatenate([np.empty((0, 3), np.int32), *parts]))

    @classmethod
    def union(cls, masks: Iterable['Mask']) -> 'Mask':
        x, top, bottom = np.concatenate([mask.runs for mask in masks]).astype(np.int64).T
        pitch = bottom.max(initial=0) + 1  # so that the runs of two columns never touch
        starts, stops = _joined(np.sort(x * pitch + top), np.sort(x * pitch + bottom))
        return cls(np.stack([starts // pitch, starts % pitch, stops % pitch], 1).astype(np.int32))

    @property
    def area(self) -> int:
        return int((self.runs[:, 2] - self.runs[:, 1]).sum())

    def bounds(self) -> Window:
        """The smallest window that holds the mask."""
        if not len(self.runs):
            return whole((0, 0))
        (left, top, _), (right, _, bottom) = self.runs.min(0).tolist(), self.runs.max(0).tolist()
        return slice(top, bottom), slice(left, right + 1)

    def moved(self, x: int, y: int) -> 'Mask':
        return Mask(self.runs + np.array([x, y, y], np.int32))

    def within(self, window: Window) -> 'Mask':
        rows, columns = window
        first, last = self.runs[:, 0].searchsorted([columns.start, columns.stop])
        runs = self.runs[first:last].copy()
        runs[:, 1:] = runs[:, 1:].clip(rows.start, rows.stop)
        return Mask(runs[runs[:, 1] < runs[:, 2]])

    def pixels(self, window: Window) -> np.ndarray:
        """The part in `window`, as booleans."""
        rows, columns = window
        x, top, bottom = self.within(window).moved(-columns.start, -rows.start).runs.T
        edges = np.zeros((rows.stop - rows.start + 1, columns.stop - columns.start), bool)
        edges[top, x] = edges[bottom, x] = True
        return np.logical_xor.accumulate(edges[:-1])

    def coco(self, shape: Shape) -> dict[str, Any]:
        """COCO's compressed form, for an image of this shape."""
        from pycocotools.mask import frPyObjects

        height, width = shape
        x, top, bottom = self.runs.astype(np.int64).T
        edges = np.stack(_joined(x * height + top, x * height + bottom), 1).ravel()
        counts = np.diff(edges[edges < height * width], prepend=0, append=height * width)
        return frPyObjects({'size': [height, width], 'counts': counts.tolist()}, height, width)


@dataclass(frozen=True, eq=False, repr=False)
class Masks:
    """The masks of an image of the shape `size`. They can be indexed like a (K, H, W) array."""

    masks: Sequence[Mask]
    size: Shape

    @classmethod
    def of(cls, pixels: np.ndarray) -> 'Masks':
        return cls(list(map(Mask.of, pixels)), (pixels.shape[1], pixels.shape[2]))

    @classmethod
    def cat(cls, parts: Sequence['Masks']) -> 'Masks':
        """mmengine's `InstanceData` needs this to select from its fields."""
        return cls([mask for part in parts for mask in part], parts[0].size)

    def __repr__(self) -> str:
        return f'<{len(self)} masks of size {self.size}>'

    def __len__(self) -> int:
        return len(self.masks)

    def __iter__(self) -> Iterator[Mask]:
        return iter(self.masks)

    def __getitem__(self, index: slice | np.ndarray) -> 'Masks':
        if isinstance(index, slice):
            return type(self)(self.masks[index], self.size)
        return type(self)([self.masks[i] for i in np.arange(len(self))[index]], self.size)

    def are_large(self) -> bool:
        return are_large(len(self), self.size)

    def astype(self, dtype: Any) -> np.ndarray:
        """The (K, H, W) array. mmdet's visualizer asks for it by this name."""
        pixels = np.zeros((len(self), *self.size), dtype)
        for plane, mask in zip(pixels, self, strict=True):
            plane[mask.bounds()] = mask.pixels(mask.bounds())
        return pixels

    def coco(self) -> list[dict[str, Any]]:
        return [mask.coco(self.size) for mask in self]


def are_large(count: int, shape: Sequence[int]) -> bool:
    """Whether `count` masks of an image of this shape are too large to hold as an array."""
    return count * shape[0] * shape[1] > DENSE_LIMIT


def _joined(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Join the intervals that touch or overlap. Both arrays are sorted."""
    (gaps,) = (starts[1:] > stops[:-1]).nonzero()
    return np.append(starts[:1], starts[gaps + 1]), np.append(stops[gaps], stops[-1:])


def _bilinear_weights(start: float, end: float, length: int, cells: int) -> tuple[int, np.ndarray]:
    """The first pixel near a box, and (pixels, cells): each cell's share in those from there on."""
    first, last = max(floor(start) - 1, 0), min(ceil(end) + 1, length)
    centres = np.arange(first, last) + 0.5
    along = (centres - start) / (end - start) if end > start else np.full_like(centres, 0.5)
    distances = abs((along * cells - 0.5)[:, None] - np.arange(cells))
    return first, (1 - distances).clip(0).astype(np.float32)
