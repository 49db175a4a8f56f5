"""Finding a user's images, and the split that each belongs to."""

import hashlib
import os
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import TypeVar

from PIL import ExifTags, Image
from tqdm import tqdm

from rdnet_mm.errors import UserError

T = TypeVar('T')
R = TypeVar('R')

IMAGE_SUFFIXES = ('.jpg', '.jpeg', '.png', '.bmp', '.tif', '.tiff', '.webp', '.ppm', '.pgm')
VAL_SHARE = 0.2
#: About 32,000 × 32,000, which is OpenCV's limit too. Pillow refuses at twice its setting.
MAX_PIXELS = 2**30
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS // 2)
_SPLIT = re.compile(
    r'(?<![a-z])(?:(train)(?:ing)?|e?(val)(?:id|idation|uation)?|(test)(?:ing)?)(?:annot|(?![a-z]))'
)


def list_files(root: Path, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> list[str]:
    """Sorted paths under `root`, relative to it, without what macOS and Jupyter leave behind."""
    found = []
    for folder, folders, names in os.walk(root, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(('.', '__MACOSX'))]
        inside = Path(folder).relative_to(root).as_posix()
        prefix = '' if inside == '.' else f'{inside}/'
        found += [prefix + n for n in names if n.lower().endswith(suffixes) and n[0] != '.']
    return sorted(found, key=text_key)


def read_lines(file: Path) -> list[str]:
    """The lines of a list that a user wrote, less the blank ones."""
    try:
        return list(filter(None, map(str.strip, file.read_text('utf-8-sig').splitlines())))
    except UnicodeDecodeError as error:
        raise UserError(f'{file} is not UTF-8. Save it in that encoding.') from error


def text_key(name: str) -> str:
    """macOS stores an accent apart from its letter. This makes both spellings one."""
    return unicodedata.normalize('NFC', name)


@lru_cache(maxsize=2**12)
def split_in(path: str) -> str | None:
    """'train', 'val' or 'test', if `path` holds that word: `val2017`, `TestSet/images`.

    A folder that is only the word outranks one that mentions it, and a deeper one a shallower.
    """
    parts = re.sub(r'(?<=[a-z])(?=[A-Z])', '_', path).lower().split('/')[::-1]
    matches = chain(map(_SPLIT.fullmatch, parts), map(_SPLIT.search, parts))
    return next((match[match.lastindex or 0] for match in matches if match), None)


def held_out(names: Iterable[str], seed: int = 0) -> set[str]:
    """A fifth of `names` for validation: the same fifth on any machine and in any order."""
    ranked = sorted(names, key=lambda n: hashlib.sha256(f'{seed}:{text_key(n)}'.encode()).digest())
    return set(ranked[: max(round(len(ranked) * VAL_SHARE), 1)]) if len(ranked) > 1 else set()


def val_split(splits: Iterable[str | None]) -> str | None:
    """The split to validate on: 'val', or else 'test'. None means that one must be drawn."""
    found = set(splits)
    trainable = bool(found - {'val', 'test'})
    return next((name for name in ('val', 'test') if name in found and trainable), None)


def choose_splits(
    asked: str, found: Collection[str], source: str | None, root: Path
) -> tuple[list[str], str]:
    """Which of a folder's splits a data set takes, and words that tell the user so.

    Args:
        asked: 'train', 'val', 'test' or 'all'.
        source: The split that 'val' came from, or None if it was drawn.
    """
    if asked == 'all':
        return list(found), f'all the labelled images in {root}'
    if asked in ('val', source):
        return ['val'], f'the {source} split of {root}' if source else describe_drawn(root)
    if asked not in found:
        raise UserError(
            f'{root} has no labelled {asked} split. Give `test` `--split val` or `--split all`.'
        )
    return [asked], f'the {asked} split of {root}'


def describe_drawn(source: str | Path) -> str:
    return f'the fifth of {source} that is drawn for validation; `--split all` scores all of it'


def open_image(path: Path) -> Image.Image:
    try:
        return Image.open(path)
    except (OSError, Image.DecompressionBombError) as error:
        raise UserError(f'Cannot read the image {path}: {error}') from error


def image_size(path: Path, ignore_exif: bool = False) -> tuple[int, int]:
    """(height, width) as a viewer shows it, from the header alone."""
    with open_image(path) as image:
        # Asking a PNG that has shown no EXIF yet would decode all of it.
        has_exif = not ignore_exif and (image.format != 'PNG' or 'exif' in image.info)
        turned = has_exif and image.getexif().get(ExifTags.Base.Orientation, 1) > 4
        return image.size if turned else (image.height, image.width)


def size_mismatch(image: str | Path, size: Sequence[int], label: str, other: Sequence[int]) -> str:
    """The message for an image whose `label` has another (height, width)."""
    message = f'{image} is {size[1]}×{size[0]}, but {label} is {other[1]}×{other[0]}.'
    if tuple(size) == tuple(reversed(other)):
        return f'{message} If the labels ignore EXIF rotation, give `new` `--ignore-exif`.'
    return f'{message} Labels must be made at the size of their image.'


def in_parallel(function: Callable[[T], R], items: Sequence[T], title: str) -> list[R]:
    """Map over files with threads, since the decoders let go of the interpreter's lock."""
    chunks = [items[i : i + 64] for i in range(0, len(items), 64)]
    results: list[R] = []
    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        with tqdm(desc=title, total=len(items), unit='file', disable=None, leave=False) as bar:
            for done in pool.map(lambda chunk: list(map(function, chunk)), chunks):
                results += done
                bar.update(len(done))
    finally:
        pool.shutdown(cancel_futures=True)
    return results
