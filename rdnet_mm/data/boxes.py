"""Measure labelled boxes, decide which can be used, and recognise those in the wrong form.

Images and annotations are in COCO's form, so a `bbox` is (left, top, width, height) in pixels.
"""

from collections.abc import Iterable, Mapping, Sequence
from math import isfinite
from operator import mul
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

#: mmdet does not train on such a box, but COCO's protocol scores it.
TOO_THIN = 'its box is under a pixel wide or high'
_NOT_FINITE = 'a coordinate is not a finite number'


def complete_shape(annotation: dict[str, Any]) -> None:
    """Fill in `bbox`, `area` and `segmentation` from one another, and set `maskless`.

    An object with no outline gets its box as its polygon. One with no shape gets a `fault`.
    """
    outline, box = annotation.get('segmentation'), annotation.get('bbox')
    area = annotation.get('area') or 0
    if outline and not (box and area > 0):
        around, measured = _measure(outline)
        box, area = box or around, area if area > 0 else measured
    if outline and isinstance(outline, list) and not isfinite(sum(map(sum, outline))):
        annotation['fault'] = _NOT_FINITE
    if not box:
        annotation.setdefault('fault', 'it has neither a box nor an outline')
        box = [0, 0, 0, 0]
    left, top, width, height = annotation['bbox'] = box
    annotation['maskless'] = not (outline and area > 0)
    if annotation['maskless']:
        right, bottom = left + width, top + height
        outline = [[left, top, right, top, right, bottom, left, bottom]]
    annotation['segmentation'], annotation['area'] = outline, area if area > 0 else width * height


def _measure(outline: Any) -> tuple[list[float], float]:
    """The box and the area of polygons, or of run lengths."""
    if isinstance(outline, dict):
        from pycocotools import mask

        if isinstance(outline['counts'], list):
            outline = mask.frPyObjects(outline, *outline['size'])
        return mask.toBbox(outline).tolist(), float(mask.area(outline))
    area = 0.0
    for polygon in outline:
        xs, ys = polygon[::2], polygon[1::2]
        area += abs(sum(map(mul, xs, ys[1:] + ys[:1])) - sum(map(mul, ys, xs[1:] + xs[:1]))) / 2
    return box_around([value for polygon in outline for value in polygon]), area


def box_around(points: Sequence[float]) -> list[float]:
    """The `bbox` of x1, y1, x2, y2 and so on."""
    xs, ys = points[::2], points[1::2]
    return [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]


def fault_of(annotation: Mapping[str, Any], image: Mapping[str, Any]) -> str | None:
    """Why an object is left out, or None. It covers all that mmdet's parser would drop."""
    if 'fault' in annotation:
        return str(annotation['fault'])
    left, top, width, height = annotation['bbox']
    if not isfinite(left + top + width + height):
        return _NOT_FINITE
    if width <= 0 or height <= 0:
        return 'its box has a negative size' if min(width, height) < 0 else 'its box has no area'
    if left >= image['width'] or top >= image['height'] or left + width <= 0 or top + height <= 0:
        return 'its box is outside the image'
    if width > 2 * image['width'] or height > 2 * image['height']:
        return 'its box is over twice the size of the image'
    return TOO_THIN if width < 1 or height < 1 else None


def wrong_form(boxes: Sequence[Sequence[float]], normalised: bool) -> str | None:
    """What the boxes look like, if most of them are not in the form that their format asks for.

    Args:
        boxes: Each `bbox`, followed by the width and the height of its image.
        normalised: The file gives centres and sizes as shares of the image's size, as YOLO does.
    """
    tiny = huge = as_corners = overhanging = 0
    for left, top, width, height, right_edge, bottom_edge in boxes:
        tiny += 0 < width <= 1 and 0 < height <= 1 and left <= 1 and top <= 1
        huge += width > 2 * right_edge and height > 2 * bottom_edge
        x, y = (left + width / 2, top + height / 2) if normalised else (left, top)
        as_corners += x < width <= right_edge + 1 and y < height <= bottom_edge + 1
        overhanging += (
            min(left / right_edge, top / bottom_edge) < -0.05
            or max((left + width) / right_edge, (top + height) / bottom_edge) > 1.05
        )
    if 2 * tiny > len(boxes):
        if normalised:
            return "look as if they were divided by the image's size twice. Divide them once."
        return "look normalised, from 0 to 1. Multiply them by the image's width and height."
    if normalised and 2 * huge > len(boxes):
        return "look as if they are in pixels. Divide them by the image's width and height."
    # Large objects pass for corners too, but they stay inside their images.
    if as_corners >= 0.95 * len(boxes) and overhanging >= max(0.1 * len(boxes), 3):
        first = 'centre x, centre y' if normalised else 'left, top'
        return f'look like corners (x1, y1, x2, y2). Write each as {first}, width, height.'
    return None


def most_in_window(
    images: Iterable[Sequence[Sequence[float]]], window: Sequence[int], steps: int = 8
) -> int:
    """The most objects in a window of (height, width), which moves by a part of its size.

    Args:
        images: For each image, the (x, y) centres of its objects.
        steps: How many moves take the window across its own side.
    """
    most = 0
    for centres in images:
        if len(centres) > most:
            cells = (np.array(centres) * steps // tuple(window)[::-1]).astype(int)
            cells -= cells.min(axis=0)
            counts = np.zeros(cells.max(axis=0) + steps, dtype=int)
            np.add.at(counts, tuple(cells.T), 1)
            most = max(most, int(sliding_window_view(counts, (steps, steps)).sum((2, 3)).max()))
    return most
