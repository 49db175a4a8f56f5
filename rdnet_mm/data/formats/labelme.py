"""LabelMe: a JSON file of shapes for each image."""

import re
from base64 import b64decode
from collections import defaultdict
from collections.abc import Mapping, Sequence
from io import BytesIO
from math import dist, isfinite
from typing import Any

import numpy as np
from PIL import Image

from rdnet_mm.data.boxes import box_around
from rdnet_mm.data.formats.coco import read_json, run_lengths
from rdnet_mm.data.formats.label_files import LabelFile, LabelFormat, Shape, Size
from rdnet_mm.errors import UserError

#: The fewest points of each kind of shape that has an area. Forks of LabelMe add the last two.
_POINTS = {
    'polygon': 3,
    'rectangle': 2,
    'circle': 2,
    'mask': 2,
    'rotation': 4,
    'oriented_rectangle': 4,
}
_ANGLES = np.linspace(0, 2 * np.pi, 64, endpoint=False)


class LabelMe(LabelFormat):
    name, suffix = 'LabelMe', '.json'
    signature = re.compile(rb'"(shapes|imagePath|imageData)"\s*:')

    def read(self, file: str, size: Size) -> LabelFile:
        data = read_json(self.root / file)
        try:
            groups = defaultdict(list)
            for number, written in enumerate(data['shapes'], start=1):
                shape, group = _shape(written, f'shape {number}', size), written.get('group_id')
                is_alone = group in (None, '') or shape.fault
                groups[number if is_alone else (shape.name, str(group))].append(shape)
            height, width = (int(float(data.get(f'image{s}') or 0)) for s in ('Height', 'Width'))
            shapes = [_joined(parts, size) for parts in groups.values()]
        except (AttributeError, KeyError, OSError, OverflowError, TypeError, ValueError) as error:
            reason = f'{type(error).__name__} {error}'
            raise UserError(f'{self.root / file} is not a LabelMe file: {reason}.') from error
        stated = (height, width) if height and width else None
        return LabelFile(shapes, stated, str(data.get('imagePath') or ''))


def _shape(written: Mapping[str, Any], place: str, size: Size) -> Shape:
    if written['label'] in (None, ''):
        raise ValueError(f'{place} has no label')
    shape = Shape(str(written['label']), place)
    kind = (written.get('shape_type') or 'polygon').strip().lower()
    points = [float(value) for x, y in written['points'] for value in (x, y)]
    if shape.name == '__ignore__':
        return shape._replace(fault='it is labelled __ignore__')
    if kind not in _POINTS:
        return shape._replace(fault=f'a {kind!r} shape has no area')
    if len(points) < 2 * _POINTS[kind] or not isfinite(sum(points)):
        return shape._replace(fault=f'its {kind} has too few points, or one that is not a number')
    if kind == 'rectangle':
        return shape._replace(bbox=box_around(points))
    if kind == 'mask':
        return shape._replace(segmentation=_painted(written['mask'], points, size))
    if kind == 'circle':  # the centre, and a point on the rim
        rim = dist(points[:2], points[2:4]) * np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1)
        points = (rim + points[:2]).clip(0, size[::-1]).round(2).ravel().tolist()
    return shape._replace(bbox=box_around(points), segmentation=[points])


def _painted(png: str, corners: Sequence[float], size: Size) -> dict[str, Any]:
    """The run lengths of a mask that covers only the box between `corners`."""
    patch = Image.open(BytesIO(b64decode(png))).convert('L')
    whole = Image.new('L', size[::-1])
    left, top, *_ = box_around(corners)
    whole.paste(patch, (int(left), int(top)))
    return run_lengths(np.asarray(whole) > 0)


def _joined(parts: Sequence[Shape], size: Size) -> Shape:
    """One object from the shapes that share a label and a `group_id`."""
    if len(parts) == 1:
        return parts[0]
    from pycocotools import mask

    outlines = [part.segmentation for part in parts if part.segmentation]
    joined: Any = [polygon for own in outlines if isinstance(own, list) for polygon in own]
    if painted := [own for own in outlines if isinstance(own, dict)]:
        joined = mask.merge(painted + (mask.frPyObjects(joined, *size) if joined else []))
    boxes = [part.bbox or mask.toBbox(part.segmentation).tolist() for part in parts]
    corners = [value for x, y, w, h in boxes for value in (x, y, x + w, y + h)]
    return parts[0]._replace(bbox=box_around(corners), segmentation=joined)
