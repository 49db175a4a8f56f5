"""Files that name a data set's classes: plain lists, CVAT's label maps and Roboflow's table."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from rdnet_mm.data.files import called, read_lines, with_suffix, wrapper_of
from rdnet_mm.data.tables import column_name, read_rows, without_zero_decimals
from rdnet_mm.errors import UserError, repeats, some

PLAIN_LISTS = 'class_names.txt', 'classes.txt', 'labels.txt'
# NAME:R,G,B:PARTS:ACTIONS, where the last two may be missing.
_LABEL_MAP_LINE = re.compile(r'(.+?)\s*:\s*(\d+)[\s,;]+(\d+)[\s,;]+(\d+)\s*(:.*)?')
_LABEL_COLOURS_LINE = re.compile(r'(\d+)[\s,;]+(\d+)[\s,;]+(\d+)[\s,;]+(.+)')


def plain_names(root: Path, files: Sequence[str]) -> list[str] | None:
    """The names in a file that has one on each line, and that lies above all the images."""
    wrapper = wrapper_of(with_suffix(files))
    for name in PLAIN_LISTS:
        for file in called(files, name):
            if wrapper.startswith(file[: -len(name)]):
                return [line for line in read_lines(root / file) if line != '__ignore__']
    return None


def refuse_alike(names: Collection[str], source: str | Path) -> None:
    """Raise for classes that differ only in case, as labels do that people type one by one."""
    if alike := repeats(name.casefold() for name in names):
        spellings = [name for name in names if name.casefold() == alike[0]]
        raise UserError(
            f'{source} has the classes {some(spellings)}. '
            'Spell them alike, or if they differ, list every class in `--classes`.'
        )


def label_map(root: Path, files: Sequence[str]) -> list[tuple[str, str | None]]:
    """The name and the '#rrggbb' colour of each class, in order, from the file that CVAT writes."""
    found = called(files, 'labelmap.txt') or called(files, 'label_colors.txt')
    maps = {file: _read_label_map(root / file) for file in found}
    first, entries = next(iter(maps.items()), ('', []))
    for file in maps:
        if maps[file] != entries:
            raise _disagreement(root, first, file)
    return entries


def _read_label_map(file: Path) -> list[tuple[str, str | None]]:
    entries: list[tuple[str, str | None]] = []
    lines = [line for line in read_lines(file) if not line.startswith('#')]
    form = 'NAME:R,G,B::'
    if file.name.lower() == 'label_colors.txt':
        form = 'R G B NAME'
        matches = map(_LABEL_COLOURS_LINE.fullmatch, lines)
        lines = [m.expand(r'\4:\1,\2,\3') if m else x for m, x in zip(matches, lines, strict=True)]
    has_colours = any(map(_LABEL_MAP_LINE.fullmatch, lines))
    for line in lines:
        match = _LABEL_MAP_LINE.fullmatch(line)
        if match and max(colour := [int(part) for part in match.group(2, 3, 4)]) < 256:
            entries.append((match[1], f'#{bytes(colour).hex()}'))
        elif not has_colours and re.fullmatch('[^:]+(::.*|:)?', line):
            entries.append((line.partition(':')[0], None))
        else:
            raise UserError(f'{file} has the line {line!r}. Write it as {form}')
    return entries


def pixel_values(root: Path, files: Sequence[str]) -> dict[int, str]:
    """The class of each mask value, from the `_classes.csv` that Roboflow puts in each split."""
    names: dict[int, str] = {}
    tables = called(files, '_classes.csv')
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


def _disagreement(root: Path, first: str, second: str) -> UserError:
    return UserError(
        f'In {root}, {first} and {second} give the classes different values. '
        'Export all the masks with one list of classes.'
    )
