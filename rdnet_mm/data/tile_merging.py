"""Merge what a detector finds in overlapping tiles, so that each object is given once.

Two tiles' detections are compared only in the region that both tiles saw, where a fragment and the
whole object look alike. A tile gives each object at most one detection, so neighbours stay apart
however much they overlap. The object is then taken from a tile that saw all of it, or is pieced
together if none did.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from rdnet_mm.data.labels import Labels
from rdnet_mm.data.run_lengths import Mask, Masks
from rdnet_mm.data.tiles import Shape, Tiles, Window
from rdnet_mm.errors import UserError

#: Its strength, and the indices of two detections that may be of one object.
Link = tuple[float, int, int]

#: Two detections are of one object if they agree by more than this, as in the usual NMS.
AGREEMENT = 0.5
#: Multiplies left, top, right and bottom, so that a greater value is further out on every side.
_OUTWARD = np.array([-1, -1, 1, 1])


def require_overlap(tiles: Tiles) -> Tiles:
    if any(step >= side for side, step in zip(tiles.crop_size, tiles.stride, strict=True)):
        raise UserError(
            f"A detector's tiles of {tiles.crop_size} must overlap, or an object on their border "
            f'would be counted twice. Make the stride {tiles.stride} smaller.'
        )
    return tiles


def merge_detections(tiles: Tiles, shape: Shape, found: Sequence[Labels]) -> Labels:
    """The image's objects, by falling score.

    Args:
        found: The detections of each of `tiles.windows(shape)`, in that tile's own coordinates.
    """
    seen = _Detections.collect(tiles.windows(shape), shape, found)
    links: list[Link] = []
    better_views = defaultdict(set)
    for first, second in _overlapping_tiles(tiles, shape):
        ours, theirs = seen.reaching(first, second), seen.reaching(second, first)
        for detections, tile in (ours, second), (theirs, first):
            for i in detections[seen.shown_better(detections, tile)].tolist():
                better_views[i].add(tile)
        if len(ours) and len(theirs):
            links += _less_rivals(list(seen.links(ours, theirs)))

    groups = []
    for group in _group(seen.tile.tolist(), links):
        # A fragment is a false alarm if a tile that saw more of the place found no such object.
        if not all(better_views[i] - group.keys() for i in group.values()):
            groups.append(seen.sources(np.array(list(group.values()))))
    groups.sort(key=lambda group: -seen.scores[group].max())
    boxes = [(seen.boxes[group] * _OUTWARD).max(axis=0) * _OUTWARD for group in groups]
    masks = None
    if seen.masks is not None:
        masks = Masks([Mask.union(seen.masks[i] for i in group) for group in groups], shape)
    return Labels(
        classes=seen.classes[[group[0] for group in groups]],
        boxes=np.array(boxes, np.float32).reshape(-1, 4),
        masks=masks,
        scores=np.array([seen.scores[group].max() for group in groups], np.float32),
    )


@dataclass
class _Detections:
    """The N detections of all T tiles, in the image's coordinates and in the tiles' order.

    Attributes:
        frames: (T, 4), each tile as a box.
        tile: (N,), the tile of each detection.
        margins: (N, 4), how far each side of a box may be from where it belongs.
        cut: (N, 4), whether that side is at an edge of its tile beyond which the image goes on.
    """

    frames: np.ndarray
    tile: np.ndarray
    classes: np.ndarray
    scores: np.ndarray
    boxes: np.ndarray
    masks: list[Mask] | None
    margins: np.ndarray
    cut: np.ndarray

    @classmethod
    def collect(cls, windows: list[Window], shape: Shape, found: Sequence[Any]) -> '_Detections':
        frames = np.array([[x.start, y.start, x.stop, y.stop] for y, x in windows])
        tile = np.repeat(np.arange(len(found)), [len(labels.boxes) for labels in found])
        classes, scores, boxes = (
            np.concatenate([getattr(labels, name) for labels in found])
            for name in ('classes', 'scores', 'boxes')
        )
        boxes = boxes + np.tile(frames[tile, :2], 2)
        masks = None
        if any(labels.run_lengths is not None for labels in found):
            local = (mask for labels in found for mask in labels.run_lengths or ())
            masks = [mask.moved(*frames[t, :2]) for mask, t in zip(local, tile, strict=True)]
        margins = np.tile(np.maximum(0.03 * (boxes[:, 2:] - boxes[:, :2]), 2), 2)
        inner = frames[tile] != (0, 0, shape[1], shape[0])
        cut = inner & ((frames[tile] - boxes) * _OUTWARD < margins)
        return cls(frames, tile, classes, scores, boxes, masks, margins, cut)

    def reaching(self, tile: int, other: int) -> np.ndarray:
        """The indices of the detections of `tile` that reach into the tile `other`."""
        own = np.arange(*self.tile.searchsorted([tile, tile + 1]))
        boxes, frame = self.boxes[own], self.frames[other]
        return own[((boxes[:, :2] < frame[2:]) & (boxes[:, 2:] > frame[:2])).all(axis=1)]

    def shown_better(self, detections: np.ndarray, tile: int) -> np.ndarray:
        """Whether `tile` shows all of each detection, and more of an object that is cut."""
        further = (self.frames[tile] - self.frames[self.tile[detections]]) * _OUTWARD
        clear = (self.frames[tile] - self.boxes[detections]) * _OUTWARD >= self.margins[detections]
        return ((further >= 0) | clear).all(1) & ((further > 0) & self.cut[detections]).any(1)

    def links(self, ours: np.ndarray, theirs: np.ndarray) -> Iterator[Link]:
        """The pairs among two tiles' detections that may be of the same object."""
        frames = self.frames[self.tile[[ours[0], theirs[0]]]] * _OUTWARD
        shared = frames.min(axis=0) * _OUTWARD
        a, b = (self.boxes[i].clip(*np.tile(shared.reshape(2, 2), 2)) for i in (ours, theirs))
        common = np.minimum(a[:, None, 2:], b[:, 2:]) - np.maximum(a[:, None, :2], b[:, :2])
        same_class = self.classes[ours, None] == self.classes[theirs]
        rows, columns = ((common > 0).all(axis=2) & same_class).nonzero()
        i, j, common = ours[rows], theirs[columns], common[rows, columns]
        sizes = np.stack([a[rows, 2:] - a[rows, :2], b[columns, 2:] - b[columns, :2]])
        overlaps = common.prod(1) / (sizes.prod(2).sum(0) - common.prod(1))
        # Only a cut counts that the other tile sees past.
        cuts = np.stack([self.cut[i], self.cut[j]]) & (frames < frames[::-1])[:, None]
        if (frames[0] == frames[1]).any():
            axis = int(frames[0, 0] == frames[1, 0])
            agreements = np.maximum(_seam_agreement(common, sizes, cuts.any(2), axis), overlaps)
        else:  # the tiles share a corner, into which a fragment's box may reach without its object
            agreements = overlaps * ~cuts.any(axis=(0, 2))
        left, top, right, bottom = shared.tolist()
        window = slice(top, bottom), slice(left, right)
        for *pair, overlap, agreement in zip(i, j, overlaps, agreements, strict=True):
            if (exact := self._mask_overlap(pair, window)) is not None:
                overlap, agreement = exact, exact and max(exact, agreement)
            if agreement > AGREEMENT:
                # The scores keep a weak duplicate from taking a confident detection's partner.
                strength = (overlap * agreement) ** 2 * np.sqrt(self.scores[pair].prod())
                yield float(strength), pair[0], pair[1]

    def _mask_overlap(self, pair: Sequence[int], window: Window) -> float | None:
        """The IoU of two masks in `window`. None if they have no pixels there to compare."""
        parts = [self.masks[i].within(window) for i in pair] if self.masks else []
        if not (total := sum(part.area for part in parts)):
            return None
        return total / Mask.union(parts).area - 1

    def sources(self, group: np.ndarray) -> np.ndarray:
        """Of an object's detections, the best that saw all of it, or else every one."""
        if len(group) == 1:
            return group
        extent = (self.boxes[group] * _OUTWARD).max(axis=0)
        outgrown = extent - self.frames[self.tile[group]] * _OUTWARD > self.margins[group]
        complete = group[~(self.cut[group] | outgrown).any(axis=1)]
        return complete[[self.scores[complete].argmax()]] if len(complete) else group


def _seam_agreement(common: np.ndarray, sizes: np.ndarray, cut: np.ndarray, axis: int) -> Any:
    """Like the IoU of P pairs of boxes, but allowing for what a cut hides.

    A fragment of a disc is as deep as the disc's part in the shared region, but is not as wide.

    Args:
        common: (P, 2), the width and height of each pair's intersection.
        sizes: (2, P, 2), those of the two boxes, clipped to the shared region.
        cut: (2, P), whether each box is cut by the seam.
        axis: 0 if the tiles are side by side, or 1 if one is above the other.
    """
    overlaps = common / (sizes.sum(axis=0) - common)
    contained = (common / sizes)[..., 1 - axis] * cut
    # Two fragments of a slanting object overlap only a little along the seam.
    along = np.minimum(contained.max(axis=0) * np.where(cut.all(axis=0), 4, 1), 1)
    return overlaps[:, axis] * np.maximum(along, overlaps[:, 1 - axis])


def _overlapping_tiles(tiles: Tiles, shape: Shape) -> Iterator[tuple[int, int]]:
    """Each pair of tiles that overlap, as indices into `tiles.windows(shape)`."""
    rows, columns = tiles.spans(shape)
    for (r, s), (c, d) in product(_overlapping_spans(rows), _overlapping_spans(columns)):
        if (r, c) < (s, d):
            yield r * len(columns) + c, s * len(columns) + d


def _overlapping_spans(spans: list[slice]) -> list[tuple[int, int]]:
    pairs = product(enumerate(spans), repeat=2)
    return [(i, j) for (i, a), (j, b) in pairs if a.start < b.stop and b.start < a.stop]


def _less_rivals(links: list[Link]) -> list[Link]:
    """Weaken two tiles' links that compete for a detection, so that clearer ones are made first."""
    totals: dict[int, float] = defaultdict(lambda: 1e-30)
    for strength, i, j in links:
        totals[i] += strength
        totals[j] += strength
    return [(strength**3 / (totals[i] * totals[j]), i, j) for strength, i, j in links]


def _group(tiles: list[int], links: list[Link]) -> list[dict[int, int]]:
    """Follow the links, strongest first. Each group maps a tile to its one detection there."""
    groups = [{tile: i} for i, tile in enumerate(tiles)]
    for _, i, j in sorted(links, reverse=True):
        kept, joined = groups[i], groups[j]
        if kept.keys().isdisjoint(joined):
            kept |= joined
            for member in joined.values():
                groups[member] = kept
    return list({id(group): group for group in groups}.values())
