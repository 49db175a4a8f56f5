"""Files that name a data set's classes: plain lists, CVAT's label map and Roboflow's table."""

import re
from collections.abc import Sequence
from pathlib import Path

from rdnet_mm.data.files import read_lines, with_suffix
from rdnet_mm.data.tables import column_name, read_rows, without_zero_decimals
from rdnet_mm.errors import UserError

_PLAIN_LISTS = 'class_names.txt', 'classes.txt', 'labels.txt'
# NAME:R,G,B:PARTS:ACTIONS, where the last two may be missing.
_LABEL_MAP_LINE = re.compile(r'(.+?)\s*:\s*(\d+)[\s,;]+(\d+)[\s,;]+(\d+)\s*(:.*)?')


def plain_names(root: Path) -> list[str] | None:
    """The names in a file that has one on each line."""
    for file in filter(Path.is_file, (root / name for name in _PLAIN_LISTS)):
        return [line for line in read_lines(file) if line != '__ignore__']
    return None


def label_map(root: Path, files: Sequence[str]) -> list[tuple[str, str | None]]:
    """The name and the '#rrggbb' colour of each class in CVAT's `labelmap.txt`, in order."""
    maps = {file: _read_label_map(root / file) for file in _called(files, 'labelmap.txt')}
    first, entries = next(iter(maps.items()), ('', []))
    for file in maps:
        if maps[file] != entries:
            raise _disagreement(root, first, file)
    return entries


def _read_label_map(file: Path) -> list[tuple[str, str | None]]:
    entries: list[tuple[str, str | None]] = []
    lines = [line for line in read_lines(file) if not line.startswith('#')]
    has_colours = any(map(_LABEL_MAP_LINE.fullmatch, lines))
    for line in lines:
        match = _LABEL_MAP_LINE.fullmatch(line)
        if match and max(colour := [int(part) for part in match.group(2, 3, 4)]) < 256:
            entries.append((match[1], f'#{bytes(colour).hex()}'))
        elif not has_colours and re.fullmatch('[^:]+(::.*|:)?', line):
            entries.append((line.partition(':')[0], None))
        else:
            raise UserError(f'{file} has the line {line!r}. Write it as NAME:R,G,B::')
    return entries


def pixel_values(root: Path, files: Sequence[str]) -> dict[int, str]:
    """The class of each mask value, from the `_classes.csv` that Roboflow puts in each split."""
    names: dict[int, str] = {}
    tables = _called(files, '_classes.csv')
    for file in tables:
        rows = read_rows(root / file)
        while len(rows) > 1 and len(rows[0].cells) < 2:
            del rows[0]  # a title
        value, name = 0, 1
        if rows and not rows[0].cell(0)[:1].isdecimal():
            header = [column_name(cell) for cell in rows.pop(0).cells]
            if not {'pixelvalue', 'class'} <= {*header}:
                raise UserError(f'{root / file} needs the columns `Pixel Value` and `Class`.')
            value, name = header.index('pixelvalue'), header.index('class')
        for row in rows:
            number = without_zero_decimals(row.cell(value))
            if not (number.isdecimal() and row.cell(name)):
                raise UserError(
                    f'Line {row.line} of {root / file} holds {row.cells}. '
                    'Write a whole number and the name of its class.'
                )
            if names.setdefault(int(number), row.cell(name)) != row.cell(name):
                raise _disagreement(root, tables[0], f'line {row.line} of {file}')
    return dict(sorted(names.items()))


def _called(files: Sequence[str], name: str) -> list[str]:
    return [file for file in with_suffix(files, (name,)) if f'/{file}'.lower().endswith(f'/{name}')]


def _disagreement(root: Path, first: str, second: str) -> UserError:
    return UserError(
        f'In {root}, {first} and {second} give the classes different values. '
        'Export all the masks with one list of classes.'
    )
