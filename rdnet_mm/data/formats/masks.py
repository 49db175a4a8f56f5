"""Read a mask file, whatever its format, and turn its values into labels."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from rdnet_mm.data.images import open_image
from rdnet_mm.data.parallel import map_with_progress
from rdnet_mm.errors import UserError

IGNORE = 255
#: A number, or a colour written '#rrggbb'.
Value = int | str


def open_mask(path: Path) -> Image.Image:
    with open_image(path) as image:
        if image.format == 'JPEG':
            raise UserError(f'The mask {path} is a JPEG, which blurs labels. Save masks as PNG.')
        try:
            return ImageOps.exif_transpose(image)
        except OSError as error:
            raise UserError(f'Cannot read the mask {path}: {error}') from error


def colours_of(mask: Image.Image) -> np.ndarray:
    """(H, W) integers, 0xrrggbb."""
    return np.asarray(mask.convert('RGBX')).view('>u4')[..., 0] >> 8


def numbers_of(mask: Image.Image) -> np.ndarray | None:
    """(H, W) grey levels or palette indices, or None for a mask in colour."""
    if mask.mode in ('1', 'LA'):
        mask = mask.convert('L')
    pixels = np.asarray(mask)
    if pixels.ndim == 2:
        return pixels.astype(np.int64) if pixels.dtype.kind == 'f' else pixels
    return pixels[..., 0] if (pixels[..., 1:3] == pixels[..., :1]).all() else None


class MaskSummary(NamedTuple):
    size: tuple[int, int]
    mode: str
    #: (number, colour, pixels) for each value. A mask in colour has None for the number.
    entries: list[tuple[int | None, int, int]]


def summarise(paths: Sequence[Path]) -> list[MaskSummary]:
    return map_with_progress(_summary, paths, 'Reading masks')


def _summary(path: Path) -> MaskSummary:
    mask = open_mask(path)
    numbers = numbers_of(mask)
    entries: list[tuple[int | None, int, int]]
    if numbers is None:
        found, counts = np.unique(colours_of(mask), return_counts=True)
        entries = [(None, int(c), int(n)) for c, n in zip(found, counts, strict=True)]
    else:
        if numbers.dtype == np.uint8:
            tally = np.bincount(numbers.ravel())
            found, counts = tally.nonzero()[0], tally[tally > 0]
        else:
            found, counts = np.unique(numbers, return_counts=True)
        table = bytes(mask.getpalette() or []) if mask.mode == 'P' else None
        entries = [
            (v, int.from_bytes(table[3 * v : 3 * v + 3], 'big') if table else v * 0x010101, n)
            for v, n in zip(found.tolist(), counts.tolist(), strict=True)
        ]
    return MaskSummary((mask.height, mask.width), mask.mode, entries)


def code(value: Value) -> int:
    return int(value[1:], 16) if isinstance(value, str) else value


def read_labels(path: Path, values: Sequence[Value], ignored: Sequence[Value]) -> np.ndarray:
    """(H, W) uint8 labels: i where the mask holds `values[i]`, and `IGNORE` for `ignored`."""
    mask, in_colour = open_mask(path), isinstance(values[0], str)
    pixels = colours_of(mask) if in_colour else numbers_of(mask)
    if pixels is None:
        raise UserError(f'The mask {path} is in colour, but the config lists numbers for masks.')
    codes = np.array([code(value) for value in (*values, *ignored)])
    labels = np.array([*range(len(values)), *[IGNORE] * len(ignored)], dtype=np.uint8)
    order = codes.argsort()
    # For uint8, build a lookup table of 256 values instead of searching for every pixel.
    keys = np.arange(256) if pixels.dtype == np.uint8 else pixels
    places = order[codes[order].searchsorted(keys).clip(max=len(codes) - 1)]
    table = np.where(codes[places] == keys, labels[places].astype(np.int16), -1)
    result = table[pixels] if pixels.dtype == np.uint8 else table
    if result.min() < 0:
        stray = int(pixels[result < 0][0])
        raise unknown_value(path, f'#{stray:06x}' if in_colour else stray, len(values))
    return result.astype(np.uint8)


def unknown_value(path: str | Path, value: Value, classes: int) -> UserError:
    return UserError(
        f'The mask {path} holds {value}, which is none of the {classes} classes. Give `new` '
        f'`--ignore-label {value!r}` if it means "unlabelled", or else `--classes NAME=VALUE …`.'
    )
