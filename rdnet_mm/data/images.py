"""The one reader of image files. It keeps every band and every bit, and turns the image upright."""

import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from rdnet_mm.data.alpha import is_transparency, without_alpha
from rdnet_mm.data.tiff import decode_tiff, is_tiff, tiff_header
from rdnet_mm.errors import UserError

#: About 32,000 × 32,000, which is OpenCV's limit. `compat.pillow_limit` raises Pillow's to match.
MAX_PIXELS = 2**30
#: OpenCV decodes these, as in stock OpenMMLab. Pillow would cut their 16-bit colour to 8 bits.
_OPENCV_FORMATS = 'JPEG', 'MPO', 'PNG', 'BMP', 'PPM', 'JPEG2000'


def read_image(path: Path, ignore_exif: bool = False, bands: int | None = None) -> np.ndarray:
    """(H, W, bands) in the file's own dtype. Colour is in RGB order, and transparency is removed.

    Args:
        bands: If the file has this many channels, they are all kept, even one tagged as alpha.
    """
    if is_tiff(path):
        header, pixels = decode_tiff(path)
        orientation = header.orientation
        has_alpha = header.has_alpha and is_transparency(pixels[..., -1])
    else:
        with open_image(path) as image:
            orientation, pixels = exif_orientation(image), _decode(image, path)
        has_alpha = pixels.shape[2] in (2, 4)
    if has_alpha and pixels.shape[2] != bands:
        pixels = without_alpha(pixels)
    return pixels if ignore_exif else upright(pixels, orientation)


def image_size(path: Path, ignore_exif: bool = False) -> tuple[int, int]:
    """(height, width) of what `read_image` gives, from the header alone."""
    if is_tiff(path):
        (height, width), orientation, *_ = tiff_header(path)
    else:
        with open_image(path) as image:
            (width, height), orientation = image.size, exif_orientation(image)
    return (width, height) if 5 <= orientation <= 8 and not ignore_exif else (height, width)


def open_image(path: Path) -> Image.Image:
    try:
        return Image.open(path)
    except Image.DecompressionBombError as error:
        reason = f'it is over the limit of {MAX_PIXELS:,} pixels'
        raise UserError(f'Cannot read {path}: {reason}.') from error
    except (OSError, SyntaxError, ValueError) as error:
        raise _damaged(path) from error


def _damaged(path: Path) -> UserError:
    return UserError(f'Cannot read {path}: it is damaged, or is not an image.')


def exif_orientation(image: Image.Image) -> int:
    """From 1 to 8. Damaged EXIF counts as upright, as it does in browsers and OpenCV."""
    # `image.getexif()` would decode a whole PNG, and obey a stale XMP tag that those ignore.
    exif = Image.Exif()
    try:
        exif.load(image.info.get('exif', b''))
        orientation = exif.get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, struct.error):
        return 1
    return int(orientation) if orientation in range(1, 9) else 1


def _decode(image: Image.Image, path: Path) -> np.ndarray:
    # A camera's JPEG may hold a preview or a depth map as further frames.
    if image.format != 'MPO' and (frames := getattr(image, 'n_frames', 1)) > 1:
        raise UserError(f'{path} holds {frames} frames. Save each as a file of its own.')
    if image.format not in _OPENCV_FORMATS:
        try:
            is_transparent = 'A' in image.mode or 'transparency' in image.info
            return np.array(image.convert('RGBA' if is_transparent else 'RGB'))
        except (OSError, RuntimeError, SyntaxError) as error:
            raise _damaged(path) from error
    import cv2

    pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise _damaged(path)
    if pixels.ndim == 2:
        return pixels[..., None]
    to_rgb = cv2.COLOR_BGR2RGB if pixels.shape[2] == 3 else cv2.COLOR_BGRA2RGBA
    return cv2.cvtColor(pixels, to_rgb, pixels)


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """A view of `pixels` as an EXIF orientation, from 1 to 8, says to show them."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    return pixels[::-1] if orientation in (3, 4, 7, 8) else pixels


def size_mismatch(image: str | Path, size: Sequence[int], label: str, other: Sequence[int]) -> str:
    """The message for an image whose `label` has another (height, width)."""
    message = f'{image} is {size[1]}×{size[0]}, but {label} is {other[1]}×{other[0]}.'
    if tuple(size) == tuple(reversed(other)):
        return f'{message} If the labels ignore EXIF rotation, give `new` `--ignore-exif`.'
    return f'{message} Labels must be made at the size of their image.'
