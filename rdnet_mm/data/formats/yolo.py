"""YOLO: a text file for each image, with a row of numbers for each object."""

import re
from collections.abc import Iterator, Sequence
from math import isfinite
from pathlib import Path

from rdnet_mm.data.files import read_text
from rdnet_mm.data.formats.label_files import LabelFile, LabelFormat, Shape, Size, sample
from rdnet_mm.data.formats.yolo_settings import YoloSettings
from rdnet_mm.data.split_lists import ListedSplits
from rdnet_mm.errors import UserError

_SEPARATOR = re.compile(r',?[\s;]+')


class Yolo(LabelFormat):
    """A row is a class number, then a box (centre x, centre y, width, height) or a polygon."""

    name, suffix = 'YOLO', '.txt'
    signature = re.compile(rb'(?m)^\W*\d+(\.0*)?([ \t,;]+-?[\d.][\d.eE+-]*){4,}[ \t,;\r]*$')
    omits_empty_files = normalised = numbers_classes = True

    def __init__(self, root: Path, files: Sequence[str], names: Sequence[str] | None) -> None:
        super().__init__(root, files, names)
        self.settings = YoloSettings(root, files)
        self.names = names or self.settings.class_names()
        self.keypoint_columns = self.settings.keypoint_columns()

    def given_splits(self, images: Sequence[str], labelled: Sequence[str]) -> ListedSplits | None:
        return self.settings.splits(images, labelled)

    def read(self, file: str, size: Size) -> LabelFile:
        shapes = []
        for place, name, values in self._rows(file):
            sides = size[::-1] * (len(values) // 2)
            # Rounding undoes the error of printing, which would make a pixel 0.9999 wide.
            if len(values) == 4:
                x, y, width, height = values
                box = zip((x - width / 2, y - height / 2, width, height), sides, strict=True)
                shapes.append(Shape(name, place, [round(value * side, 2) for value, side in box]))
            else:
                polygon = [round(v * side, 2) for v, side in zip(values, sides, strict=True)]
                shapes.append(Shape(name, place, segmentation=[polygon]))
        return LabelFile(shapes)

    def _rows(self, file: str) -> Iterator[tuple[str, str, list[float]]]:
        """The place, the class and the box or polygon of each row."""
        path = self.root / file
        for number, line in enumerate(read_text(path).splitlines(), start=1):
            if (line := line.strip(' \t,;')) and line[0] != '#':
                try:
                    yield f'line {number}', *self._parse(line)
                except ValueError as error:
                    raise UserError(f'Line {number} of {path} is {line[:60]!r}: {error}.') from None

    def _parse(self, line: str) -> tuple[str, list[float]]:
        # Where something else separates the columns, a comma inside one is a decimal comma.
        columns = _SEPARATOR.split(line)
        columns = [c.replace(',', '.') for c in columns] if len(columns) > 1 else line.split(',')
        try:
            label, *values = map(float, columns)
        except ValueError:
            raise ValueError('a YOLO row holds only numbers') from None
        if not (label.is_integer() and label >= 0):
            raise ValueError('a YOLO row starts with a class number, from 0')
        if self.names and label >= len(self.names):
            raise ValueError(f'only the classes 0 to {len(self.names) - 1} have names')
        if self.keypoint_columns:
            if len(values) not in (4, 4 + self.keypoint_columns):
                raise ValueError(f'`kpt_shape` asks for {5 + self.keypoint_columns} columns')
            values = values[:4]
        if len(values) < 4 or len(values) % 2:
            raise ValueError(
                f'{len(columns)} columns are neither a box nor a polygon. Remove a confidence, a '
                'track id or an angle. For keypoints, give `kpt_shape` in data.yaml'
            )
        return self.names[int(label)] if self.names else str(int(label)), values

    def inspect(self, labels: Sequence[str]) -> list[str]:
        if self.keypoint_columns:
            return ['Only the boxes are used, not the keypoints.']
        rows = [row for file in sample(self.root, labels, 20) for *_, row in self._rows(file)]
        lengths = set(map(len, rows))
        if len(lengths) == 1 and 2 * sum(map(_has_keypoints, rows)) > len(rows):
            raise UserError(
                f'The rows in {self.root} look like boxes with keypoints, not polygons. Give '
                '`kpt_shape` in data.yaml, such as `kpt_shape: [17, 3]`, to train on the boxes.'
            )
        if lengths == {8}:
            return [
                'The outlines have four corners. If they are oriented boxes, each is learned as a '
                'mask, inside an upright box.'
            ]
        return []


def _has_keypoints(row: Sequence[float]) -> bool:
    """Whether a row that would pass for a polygon is a box and keypoints."""
    (x, y, width, height), rest = row[:4], row[4:]
    if len(rest) < 4 or not isfinite(sum(row)):
        return False
    flags = set(rest[2::3])
    if len(rest) % 3 == 0 and flags <= {0, 1, 2} and (2 in flags or len(rest) > 6):
        return True  # every third number says if the point is visible

    def is_inside(point: tuple[float, float]) -> bool:
        return abs(point[0] - x) <= 0.55 * width and abs(point[1] - y) <= 0.55 * height

    # Read as a polygon, the box's size would be a lone corner, far from all the others.
    points = [point for point in zip(rest[::2], rest[1::2], strict=True) if any(point)]
    return all(map(is_inside, points)) and not is_inside((width, height))
