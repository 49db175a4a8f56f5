"""Read a mask file, whatever its format, and turn its values into labels."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
from PIL import Image

from rdnet_mm.data.images import exif_orientation, open_image, upright
from rdnet_mm.data.parallel import map_with_progress
from rdnet_mm.data.pixel_counts import count_values, strips
from rdnet_mm.data.tiff import decode_tiff, is_tiff
from rdnet_mm.errors import UserError

IGNORE = 255
#: A number, 'nan', or a colour written '#rrggbb'.
Value = int | float | str
#: A file with more values than this holds no class labels, and its summary stops there.
MOST_VALUES = 1024
_NO_PIXEL = 2**62
_GREY = 0x010101
_WIDEN = 257  # 8 bits become 16 by repeating the byte


@dataclass
class Mask:
    """A mask file's content, upright.

    Attributes:
        pixels: (H, W) numbers or palette indices of any dtype, or (H, W, 3) uint8 colours.
        palette: (256,) colours as 0xrrggbb.
        no_data: The value of GDAL's no-data tag.
        is_48_bit: Whether the numbers are the greys of 16-bit RGB.
    """

    pixels: np.ndarray
    palette: np.ndarray | None = None
    no_data: Value | None = None
    is_48_bit: bool = False


def read_mask(path: Path) -> Mask:
    if is_tiff(path):
        header, pixels = decode_tiff(path, keep_indices=True)
        if header.is_lossy:
            raise _lossy(path, 'a TIFF with JPEG compression')
        palette = header.palette
        pixels = pixels.view(np.uint8) if pixels.dtype == bool else pixels
        pixels = pixels[..., :-1] if header.has_alpha else pixels
        orientation, no_data = header.orientation, header.no_data
    else:
        with open_image(path) as image:
            pixels, palette, orientation = _decode(image, path)
        no_data = None
    is_48_bit = pixels.dtype == np.uint16 and pixels.shape[2] >= 3
    pixels = upright(_numbers_or_colours(pixels, path), orientation)
    mask = Mask(pixels, is_48_bit=is_48_bit)
    if palette is not None:
        mask.palette = np.pad(_packed(palette), (0, max(256 - len(palette), 0)))
    if no_data is not None:
        mask.no_data = as_value(_as_dtype([no_data], pixels.dtype)[0])
    return mask


def _decode(image: Image.Image, path: Path) -> tuple[np.ndarray, np.ndarray | None, int]:
    """(H, W, bands) pixels as stored, the (N, 3) palette if they index one, and the orientation."""
    if image.format in ('JPEG', 'MPO', 'AVIF'):
        raise _lossy(path, 'an AVIF' if image.format == 'AVIF' else 'a JPEG')
    if image.format == 'WEBP' and _is_lossy_webp(path.read_bytes()):
        raise _lossy(path, 'a lossy WebP')
    if getattr(image, 'is_animated', False):
        raise UserError(f'The mask {path} has several frames. Save one mask in each file.')
    orientation = exif_orientation(image)
    try:
        if image.format == 'PNG' and image.mode != 'P':  # Pillow would cut 16-bit RGB to 8 bits
            return np.atleast_3d(imagecodecs.png_decode(path.read_bytes())), None, orientation
        colours = image.getpalette() if image.mode == 'P' else None
        palette = None if colours is None else np.array(colours, np.uint8).reshape(-1, 3)
        # GIF has no greyscale, so writers store greys in a palette, in an order of their own.
        is_grey_gif = image.format == 'GIF' and palette is not None and _is_grey(palette[None])
        if is_grey_gif or image.mode == '1':
            image, palette = image.convert('L'), None
        return np.atleast_3d(_to_array(image)), palette, orientation
    except (OSError, SyntaxError, ValueError, imagecodecs.PngError) as error:
        raise UserError(f'Cannot read the mask {path}: {error}') from error


def _to_array(image: Image.Image) -> np.ndarray:
    """In strips, since `np.array(image)` holds two more copies at once."""
    if image.width * image.height <= 2**22:
        return np.array(image)
    pixel = np.asarray(image.crop((0, 0, 1, 1)))
    pixels = np.empty((image.height, image.width, *pixel.shape[2:]), pixel.dtype)
    for rows in strips(pixels):
        pixels[rows] = image.crop((0, rows.start, image.width, min(rows.stop, image.height)))
    return pixels


def _is_lossy_webp(data: bytes) -> bool:
    """Walk the RIFF chunks, each a name, a size and padded content, to the one with the pixels."""
    at = 12
    while at < len(data) and not data.startswith((b'VP8 ', b'VP8L'), at):
        size = int.from_bytes(data[at + 4 : at + 8], 'little')
        at += 8 + size + size % 2
    return data.startswith(b'VP8 ', at)


def _lossy(path: Path, kind: str) -> UserError:
    return UserError(f'The mask {path} is {kind}, which blurs labels. Save masks as PNG.')


def _is_grey(colours: np.ndarray) -> bool:
    """For (H, W, 3) colours."""
    parts = (colours[rows] for rows in strips(colours))
    return all(np.array_equal(part[..., 0], part[..., i], True) for part in parts for i in (1, 2))


def _numbers_or_colours(pixels: np.ndarray, path: Path) -> np.ndarray:
    """From (H, W, bands) to `Mask.pixels`. Alpha is dropped."""
    bands = pixels.shape[2]
    is_rgb = bands in (3, 4)
    if bands == 1 or (bands == 2 and not is_tiff(path)) or (is_rgb and _is_grey(pixels)):
        return pixels[..., 0]
    if is_rgb and pixels.dtype == np.uint8:
        return pixels[..., :3]
    if is_rgb and pixels.dtype == np.uint16:
        colours = np.empty((*pixels.shape[:2], 3), np.uint8)
        for rows in strips(pixels):
            colours[rows], low = np.divmod(pixels[rows, :, :3], 256)
            if not ((low == colours[rows]) | (low == 0)).all():
                break  # 8 bits would merge some of these colours
        else:
            return colours
    raise UserError(
        f'The mask {path} has {bands} different bands of {pixels.dtype}. '
        'Save masks with one band of class numbers, or as 8-bit RGB.'
    )


def _packed(colours: np.ndarray) -> np.ndarray:
    """From (..., 3) uint8 to (...) integers, 0xrrggbb."""
    return colours[..., 0].astype('i4') << 16 | colours[..., 1].astype('i4') << 8 | colours[..., 2]


def codes_of(pixels: np.ndarray) -> np.ndarray:
    """(H, W) numbers for any part of `Mask.pixels`."""
    return _packed(pixels) if pixels.ndim == 3 else pixels


def as_value(number: Any) -> Value:
    """A pixel as a config holds it: 2.0 is 2, and a float32 has no more digits than it needs."""
    value = float(str(number))
    if not math.isfinite(value):
        return 'nan'
    return int(number) if value.is_integer() and abs(value) < 2**53 else value


def is_colour(value: Value) -> bool:
    return isinstance(value, str) and value.startswith('#')


def colour_value(code: int) -> str:
    return f'#{code:06x}'


def _as_dtype(numbers: Sequence[float], dtype: np.dtype) -> np.ndarray:
    """`numbers` in the form in which they are compared with the pixels of a mask of `dtype`."""
    if dtype.kind != 'f':  # no integer pixel equals a fraction or NaN
        whole = [n if n % 1 == 0 and abs(n) < _NO_PIXEL else _NO_PIXEL for n in numbers]
        return np.array(whole, np.int64)
    with np.errstate(over='ignore'):
        rounded = np.array(numbers, dtype)
    return np.where(np.isfinite(rounded), rounded, np.inf)  # unlike NaN, this equals itself


class MaskSummary(NamedTuple):
    size: tuple[int, int]
    has_palette: bool
    #: (number, colour, pixels) for each value. A mask in colour has None for the number, and
    #: a number that is no 8-bit grey or palette index has None for the colour.
    entries: list[tuple[Value | None, int | None, int]]
    no_data: Value | None


def summarise(paths: Sequence[Path]) -> list[MaskSummary]:
    return map_with_progress(_summary, paths, 'Reading masks')


def _summary(path: Path) -> MaskSummary:
    mask = read_mask(path)
    pixels, palette = mask.pixels, mask.palette
    counts: Counter[Any] = Counter()
    for rows in strips(pixels):
        counts.update(count_values(codes_of(pixels[rows])))
        if len(counts) > MOST_VALUES:
            break
    entries: list[tuple[Value | None, int | None, int]]
    if pixels.ndim == 3:
        entries = [(None, colour, area) for colour, area in counts.items()]
    elif palette is not None:
        entries = [(index, int(palette[index]), area) for index, area in counts.items()]
    elif pixels.dtype == np.uint8:
        entries = [(grey, grey * _GREY, area) for grey, area in counts.items()]
    else:
        entries = [(as_value(pixels.dtype.type(n)), None, area) for n, area in counts.items()]
    return MaskSummary(pixels.shape[:2], palette is not None, entries, mask.no_data)


def read_labels(path: Path, values: Sequence[Value], ignored: Sequence[Value]) -> np.ndarray:
    """(H, W) uint8 labels: i where the mask holds `values[i]`, and `IGNORE` for `ignored`."""
    return to_labels(read_mask(path), path, values, ignored)


def to_labels(
    mask: Mask, path: Path, values: Sequence[Value], ignored: Sequence[Value]
) -> np.ndarray:
    """As `read_labels`, for the `mask` that was read from `path`. It may overwrite its pixels."""
    pixels, in_colour = mask.pixels, is_colour(values[0])
    if pixels.ndim == 3 and not in_colour:
        raise UserError(f'The mask {path} is in colour, but the config lists numbers for masks.')
    listed = [int(str(v)[1:], 16) if is_colour(v) else float(v) for v in (*values, *ignored)]
    labels = np.array([*range(len(values)), *[IGNORE] * len(ignored)], np.int16)
    if mask.is_48_bit and (in_colour or all(code < 256 for code in listed)):
        # Configs of the first release list the 8-bit values of such masks.
        listed, labels = [*listed, *(code * _WIDEN for code in listed)], np.tile(labels, 2)
    codes = _as_dtype(listed, pixels.dtype)
    order = codes.argsort(kind='stable')
    codes, labels = codes[order], labels[order]

    def keys_of(part: np.ndarray) -> np.ndarray:
        if in_colour and part.ndim == 2:
            return part * np.int64(_GREY) if mask.palette is None else mask.palette[part]
        return codes_of(part)

    def look_up(keys: np.ndarray) -> np.ndarray:
        """The label for each key, or -1."""
        keys = np.where(np.isfinite(keys), keys, np.inf) if keys.dtype.kind == 'f' else keys
        places = codes[:-1].searchsorted(keys)
        return np.where(codes[places] == keys, labels[places], -1)

    # For uint8, build a lookup table of 256 values instead of searching for every pixel.
    is_bytes = pixels.ndim == 2 and pixels.dtype == np.uint8
    table = look_up(keys_of(np.arange(256)[None]))[0] if is_bytes else None
    in_place = is_bytes and pixels.flags.c_contiguous and pixels.flags.writeable
    result = pixels if in_place else np.empty(pixels.shape[:2], np.uint8)
    for rows in strips(pixels):
        part = _by_runs(look_up, keys_of(pixels[rows])) if table is None else table[pixels[rows]]
        if part.min() < 0:
            stray = keys_of(pixels[rows])[part < 0][0]
            raise unknown_value(path, (colour_value if in_colour else as_value)(stray), len(values))
        result[rows] = part
    return result


def _by_runs(function: Callable[[np.ndarray], np.ndarray], keys: np.ndarray) -> np.ndarray:
    """An elementwise `function` of `keys`, computed once for each run of equal ones."""
    flat = keys.ravel()
    starts = np.flatnonzero(np.r_[True, flat[1:] != flat[:-1]])
    return function(flat[starts]).repeat(np.diff(starts, append=flat.size)).reshape(keys.shape)


def unknown_value(path: str | Path, value: Value, classes: int) -> UserError:
    return UserError(
        f'The mask {path} holds {value}, which is none of the {classes} classes. Give `new` '
        f'`--ignore-label {value!r}` if it means "unlabelled", or else `--classes NAME=VALUE …`.'
    )
