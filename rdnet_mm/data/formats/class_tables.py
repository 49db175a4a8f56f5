"""Classification data: CSV files with a row for each image."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median_low

from rdnet_mm.data.files import LeftOut, base_name, leave_out, text_key, with_suffix
from rdnet_mm.data.formats.class_folders import read_class_folders
from rdnet_mm.data.formats.labelled import UNLABELLED_TEST
from rdnet_mm.data.split_lists import ImageIndex
from rdnet_mm.data.splits import folder_split, split_in
from rdnet_mm.data.tables import Row, column_name, read_rows, without_zero_decimals
from rdnet_mm.errors import UserError, some

TABLE_SUFFIXES = '.csv', '.tsv'
_IMAGE_COLUMN = re.compile(r'(image|img|file|photo|picture)s?(file)?(name|path|id)?s?|path|name|id')
#: In order of preference, since a table may have both a class's name and its number.
_CLASS_COLUMNS = (
    *('classname', 'labelname', 'categoryname', 'label', 'labels', 'class', 'classes'),
    *('classlabel', 'category', 'choice', 'species', 'breed', 'diagnosis', 'dx', 'target'),
    *('classid', 'labelid', 'categoryid', 'classindex'),
)
# Columns of boxes, run lengths, masks and mask values.
_OTHER_LABELS = re.compile(
    r'[xy](min|max|1|center)|b?box(es)?|encodedpixels|rle|mask.*|pixelvalue|regionshapeattributes'
)
_SPLIT_COLUMN = re.compile('(data|sub)?(split|set)|partition|phase|stage|usage')
_LABELS = re.compile('label|class|annot|truth', re.IGNORECASE)
_NOT_LABELS = re.compile('submission|prediction', re.IGNORECASE)
_OTHER_SPLIT_WORDS = {'dev': 'val', 'holdout': 'test'}
_FLAGS = {'1': True, 'true': True, '0': False, 'false': False}
_BLANKS = {'', 'NA', 'N/A', '#N/A', 'n/a', 'NaN', 'nan', 'NULL', 'null'}
_HEAD_ROWS = 200
_MOST_TABLES = 64  # more than this are files that each describe one image


@dataclass
class _Table:
    """Where a CSV file has what. Columns are counted from 0."""

    file: str
    header: Row
    image: int
    #: One column of classes, a column of 0 and 1 for each class, or none in a list of a split.
    classes: list[int]
    split: int | None

    @property
    def is_guess(self) -> bool:
        """Whether neither the file's name nor its header says that it gives classes."""
        is_named = any(column_name(self.header.cell(c)) in _CLASS_COLUMNS for c in self.classes)
        is_stated = is_named or _LABELS.search(base_name(self.file)) or _file_split(self.file)
        return bool(self.classes) and not is_stated

    def rows(self, root: Path, strict: bool = True) -> Iterator[Row]:
        rows = read_rows(root / self.file, strict=strict)
        return (r for r in rows if r.line > self.header.line and r.cells != self.header.cells)

    def classes_in(self, row: Row) -> list[str]:
        if len(self.classes) > 1:
            names = [self.header.cell(c) for c in self.classes if self._flag(row, c)]
            return [text_key(name) for name in names if name != 'Unlabeled']  # Roboflow's "none"
        beyond = row.cells[len(self.header.cells) :] if self.classes else []
        cells = [cell for cell in (*map(row.cell, self.classes), *beyond) if cell not in _BLANKS]
        return [text_key(without_zero_decimals(cell)) for cell in cells]

    def split_of(self, row: Row) -> str | None:
        if self.split is None or not (cell := row.cell(self.split)):
            return _file_split(self.file)
        if column_name(self.header.cell(self.split)) == 'isvalid':
            return 'val' if self._flag(row, self.split) else 'train'
        if split := _split_word(cell):
            return split
        raise UserError(
            f'Line {row.line} of {self.file} has the split {cell!r}. Write train, val or test.'
        )

    def _flag(self, row: Row, column: int) -> bool:
        if (flag := _as_flag(row.cell(column))) is None:
            raise UserError(
                f'Line {row.line} of {self.file} has {row.cell(column)!r} under '
                f'{self.header.cell(column)!r}. Write 0 or 1.'
            )
        return flag


def class_tables(root: Path, files: Sequence[str], asked: Collection[str] | None) -> list[str]:
    """The CSV files among `files` that give images their classes, and those that list a split.

    Args:
        asked: The classes that the user listed, if any.
    """
    names = [file for file in with_suffix(files, TABLE_SUFFIXES) if not _NOT_LABELS.search(file)]
    names = sorted(names, key=lambda name: name.count('/'))[:_MOST_TABLES]
    images = with_suffix(files) if names else []
    index = ImageIndex(images)
    tables = [table for name in names if (table := _find_columns(root, name, index))]
    stated = [table for table in tables if not table.is_guess]
    guesses = [table for table in tables if table.is_guess]
    if any(table.classes for table in stated):
        return [table.file for table in stated]
    if guesses and not _are_beside_class_folders(root, guesses, images, index, asked):
        return [table.file for table in tables]
    return []


def _are_beside_class_folders(
    root: Path,
    tables: Sequence[_Table],
    images: Sequence[str],
    index: ImageIndex,
    asked: Collection[str] | None,
) -> bool:
    """Whether folders give the classes, and `tables` something else, such as the photographers."""
    folders: dict[str, str] = {}
    with suppress(UserError):
        folders = read_class_folders(root, images)[0]
    if len(names := set(folders.values())) < 2:
        return False
    cells = {
        found[0]: tuple(table.classes_in(row))
        for table in tables
        for row in table.rows(root, strict=False)
        if len(found := index.find(_path(row.cell(table.image)), table.file, None)) == 1
    }
    if 2 * len(cells) <= len(folders) or (asked and names.issuperset(map(text_key, asked))):
        return True
    pairs = {(folders.get(image), cell) for image, cell in cells.items()}
    if asked or len(pairs) == len(names) == len(set(cells.values())):
        return False
    raise UserError(
        f'The classes in {root} may be the folders ({some(sorted(names))}) or the values in '
        f'{tables[0].file}. List them in `--classes`, or call that file labels.csv.'
    )


def read_class_tables(
    root: Path, names: Sequence[str], images: Sequence[str]
) -> tuple[dict[str, str], dict[str, str | None], list[LeftOut]]:
    """Each image's class, each one's split if it has one, and the images left out."""
    classes: dict[str, str] = {}
    listed: dict[str, str] = {}
    for table, row, image in _image_rows(root, names, images):
        for name in table.classes_in(row):
            if classes.setdefault(image, name) != name:
                raise _several_classes(root / table.file, image, [classes[image], name])
        if (split := table.split_of(row)) and listed.setdefault(image, split) != split:
            raise UserError(
                f'Line {row.line} of {root / table.file} puts {image} in {split}, but it is in '
                f'{listed[image]} too. Keep each image in one split.'
            )
    _refuse_joined_classes(root / names[0], classes)
    splits = {image: listed.get(image) or folder_split(image) for image in images}
    rest = [image for image in images if image not in classes]
    reason = f'no row of {some(names)} gives it a class'
    left_out = leave_out([image for image in rest if splits[image] != 'test'], reason)
    left_out += leave_out([image for image in rest if splits[image] == 'test'], UNLABELLED_TEST)
    return {image: classes[image] for image in images if image in classes}, splits, left_out


def _image_rows(
    root: Path, names: Sequence[str], images: Sequence[str]
) -> Iterator[tuple[_Table, Row, str]]:
    index = ImageIndex(images)
    for name in names:
        table = _find_columns(root, name, index)
        if table is None:
            raise UserError(f'{root / name} is missing, or is not a table of images and classes.')
        missing = []
        for row in table.rows(root):
            found = index.find(_path(row.cell(table.image)), name, table.split_of(row))
            if len(found) > 1:
                raise UserError(
                    f'{row.cell(table.image)!r} in line {row.line} of {root / name} may be any of '
                    f'{some(found)}. Write its folder and suffix too.'
                )
            if found:
                yield table, row, found[0]
            elif table.classes_in(row) or table.split_of(row) != 'test':
                missing.append(f'{row.cell(table.image)!r} (line {row.line})')
        if missing:
            raise UserError(
                f'{root / name} lists {some(missing)}, but {root} has no such image. '
                'Add the images, or remove those rows.'
            )


def _find_columns(root: Path, file: str, index: ImageIndex) -> _Table | None:
    """Tell a file's columns from its first rows. None if it gives neither classes nor a split."""
    if not (root / file).is_file():
        return None
    header, rows = _split_header(read_rows(root / file, _HEAD_ROWS, strict=False))
    names = [column_name(cell) for cell in header.cells]
    if not rows or any(map(_OTHER_LABELS.fullmatch, names)):
        return None
    # A column with no name in a header is pandas' row number.
    columns = {
        column: [row.cell(column) for row in rows]
        for column, name in enumerate(names)
        if not header.line or (name and not name.startswith('unnamed'))
    }

    def likeness_to_images(column: int) -> tuple[bool, bool, int]:
        cells = set(columns[column])
        found = sum(bool(index.find(_path(cell), file, None)) for cell in cells)
        is_named = found > 0 and bool(_IMAGE_COLUMN.fullmatch(names[column]))
        return bool(with_suffix(cells)), is_named, found

    unclaimed = [column for column in columns if names[column] not in _CLASS_COLUMNS]
    image = max(unclaimed, key=likeness_to_images, default=None)
    if image is None or not any(likeness_to_images(image)):
        return None
    has_suffix = bool(with_suffix(columns.pop(image)))
    named = [column for name in _CLASS_COLUMNS for column in columns if names[column] == name]
    splits = [
        column
        for column, cells in columns.items()
        if column not in named and _holds_splits(names[column], cells)
    ]
    rest = {c: cells for c, cells in columns.items() if c not in splits and names[c] != 'id'}
    classes = named[:1] or _unnamed_classes(rest)
    if len(classes) == 1 and not has_suffix and len({*columns[classes[0]]}) == len(rows) > 1:
        classes = classes if _file_split(file) else []  # this names the classes' numbers
    if not (classes or splits or _file_split(file)):
        return None
    return _Table(file, header, image, classes, next(iter(splits), None))


def _split_header(rows: list[Row]) -> tuple[Row, list[Row]]:
    """The header and the rows below it. A missing header is made up, with blank cells on line 0."""
    if not rows:
        return Row(0, []), []
    width = median_low(len(row.cells) for row in rows)
    while len(rows[0].cells) < min(width, 2) and not with_suffix(rows[0].cells):
        rows = rows[1:]  # a title
    first, *below = rows
    names = [column_name(cell) for cell in first.cells]
    is_usual = any(name in _CLASS_COLUMNS or _IMAGE_COLUMN.fullmatch(name) for name in names)
    recurs = any(c and c == row.cell(i) for row in below for i, c in enumerate(first.cells))
    has_digits = any(character.isdigit() for character in ''.join(names))
    if not with_suffix(first.cells) and (is_usual or not (recurs or has_digits)):
        return first, below
    return Row(0, [''] * width), rows


def _holds_splits(name: str, cells: list[str]) -> bool:
    words = [cell for cell in cells if '/' not in cell and _split_word(cell)]
    # A class may be called `train` too, but then the other classes are no splits.
    has_only_splits = len(words) == sum(map(bool, cells))
    return name == 'isvalid' or bool(words and (has_only_splits or _SPLIT_COLUMN.fullmatch(name)))


def _unnamed_classes(columns: Mapping[int, list[str]]) -> list[int]:
    """Where no column has a usual name for classes: the only other column, or one-hot columns."""
    if len(columns) == 1:
        [cells] = columns.values()
        is_measure = any(
            re.fullmatch(r'-?\d*[.,]\d+', without_zero_decimals(cell)) for cell in cells
        )
        is_caption = len(set(cells)) == len(cells) > 20
        return [] if is_measure or is_caption else list(columns)
    is_one_hot = all(_as_flag(cell) is not None for cells in columns.values() for cell in cells)
    return list(columns) if is_one_hot else []


def _refuse_joined_classes(file: Path, classes: Mapping[str, str]) -> None:
    """Raise for a cell such as `cat;dog`, which would pass for a class of its own."""
    examples = {name: image for image, name in classes.items()}
    for name, image in examples.items():
        parts = re.findall(r"""[^\s,;|[\]'"]+""", name)
        is_list = re.search(r'[;|]|^\[', name) or all(part in examples for part in parts)
        if len(parts) > 1 and is_list and not re.fullmatch(r'\[[^,]*]', name):
            raise _several_classes(file, image, [name])


def _several_classes(file: Path, image: str, names: list[str]) -> UserError:
    return UserError(
        f'{file} gives {image} several classes ({some(names)}). A classifier takes one class for '
        'each image, so keep one, or give the combination a name of its own.'
    )


def _as_flag(cell: str) -> bool | None:
    return _FLAGS.get(without_zero_decimals(cell).lower() or '0')


def _split_word(cell: str) -> str | None:
    return _OTHER_SPLIT_WORDS.get(cell.lower()) or split_in(cell)


def _file_split(file: str) -> str | None:
    return split_in(file.rpartition('.')[0])


def _path(cell: str) -> str:
    return cell.replace('\\', '/')
