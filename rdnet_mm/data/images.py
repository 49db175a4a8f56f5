"""Open an image or a mask with Pillow, and read its size without decoding it."""

from collections.abc import Sequence
from pathlib import Path

from PIL import ExifTags, Image

from rdnet_mm.errors import UserError

#: About 32,000 × 32,000, which is OpenCV's limit. `compat.pillow_limit` raises Pillow's to match.
MAX_PIXELS = 2**30


def open_image(path: Path) -> Image.Image:
    try:
        return Image.open(path)
    except (OSError, Image.DecompressionBombError) as error:
        raise UserError(f'Cannot read the image {path}: {error}') from error


def image_size(path: Path, ignore_exif: bool = False) -> tuple[int, int]:
    """(height, width) after EXIF rotation, read from the header alone."""
    with open_image(path) as image:
        # `getexif` would decode the whole of a PNG whose header has no EXIF.
        has_exif = not ignore_exif and (image.format != 'PNG' or 'exif' in image.info)
        turned = has_exif and image.getexif().get(ExifTags.Base.Orientation, 1) > 4
        return image.size if turned else (image.height, image.width)


def size_mismatch(image: str | Path, size: Sequence[int], label: str, other: Sequence[int]) -> str:
    """The message for an image whose `label` has another (height, width)."""
    message = f'{image} is {size[1]}×{size[0]}, but {label} is {other[1]}×{other[0]}.'
    if tuple(size) == tuple(reversed(other)):
        return f'{message} If the labels ignore EXIF rotation, give `new` `--ignore-exif`.'
    return f'{message} Labels must be made at the size of their image.'
