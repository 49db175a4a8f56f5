"""Read a CSV file as people and spreadsheets save it."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from rdnet_mm.data.files import not_utf8
from rdnet_mm.errors import UserError


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ''


def read_rows(file: Path, most: int | None = None, strict: bool = True) -> list[Row]:
    """The first `most` rows that are neither blank nor comments, with their cells stripped.

    Args:
        strict: Refuse text that is not UTF-8. To tell what a file is for, its ASCII is enough.
    """
    try:
        with file.open(encoding='utf-8-sig', errors=None if strict else 'ignore', newline='') as f:
            lines = (line.replace('\0', '') for line in f)
            head = list(islice(lines, 20))
            delimiter = max(
                '\t;,|', key=lambda d: sum(len(row.cells) > 1 for row in _rows(head, d))
            )
            return list(islice(_rows(chain(head, lines), delimiter), most))
    except UnicodeDecodeError as error:
        raise not_utf8(file) from error
    except csv.Error as error:
        raise UserError(f'{file} is not a CSV file: {error}. Is a quote left open?') from error


def _rows(lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells and not cells[0].startswith('# '):
            yield Row(reader.line_num, cells)


def without_zero_decimals(cell: str) -> str:
    """'3' for '3.0', which is how pandas writes a whole number once its column has a gap."""
    return re.sub(r'^(-?\d+)[.,]0+$', r'\1', cell) if cell.endswith('0') else cell


def column_name(cell: str) -> str:
    """A header's cell without case or punctuation: `Image ID` and `image_id` give 'imageid'."""
    return re.sub(r'[\W_]', '', cell.lower())
