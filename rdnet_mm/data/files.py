"""List a user's files, and read the lists of names that they wrote."""

import os
import unicodedata
from pathlib import Path
from typing import NamedTuple

from rdnet_mm.errors import UserError

IMAGE_SUFFIXES = ('.jpg', '.jpeg', '.png', '.bmp', '.tif', '.tiff', '.webp', '.ppm', '.pgm')


class LeftOut(NamedTuple):
    """A file or an object that is not used.

    `reason` is the same for all of a kind, so that they can be counted: 'its box has no area'.
    """

    #: 'file' or 'object'.
    unit: str
    name: str
    reason: str


def list_files(root: Path, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> list[str]:
    """Sorted paths under `root`, relative to it, skipping hidden files and `__MACOSX`."""
    found = []
    for folder, folders, names in os.walk(root, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(('.', '__MACOSX'))]
        inside = Path(folder).relative_to(root).as_posix()
        prefix = '' if inside == '.' else f'{inside}/'
        found += [prefix + n for n in names if n.lower().endswith(suffixes) and n[0] != '.']
    return sorted(found, key=text_key)


def read_lines(file: Path) -> list[str]:
    """The non-blank lines of a user's text file, stripped."""
    try:
        return list(filter(None, map(str.strip, file.read_text('utf-8-sig').splitlines())))
    except UnicodeDecodeError as error:
        raise UserError(f'{file} is not UTF-8. Save it in that encoding.') from error


def base_name(path: str) -> str:
    """The `text_key` of the last part of a path that is written with forward slashes."""
    return text_key(path.rpartition('/')[2])


def text_key(name: str) -> str:
    """Normalise a name for comparison. macOS stores 'é' as two characters, and others as one."""
    return unicodedata.normalize('NFC', name)
