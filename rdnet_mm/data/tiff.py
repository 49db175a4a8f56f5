"""Read TIFF files, whose pixels may be of any type and have any number of bands."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile

from rdnet_mm.errors import UserError

_SIGNATURES = b'II*\0', b'MM\0*', b'II+\0', b'MM\0+'  # TIFF and BigTIFF, in both byte orders
_GDAL_NO_DATA = 42113


class TiffHeader(NamedTuple):
    #: (height, width) as stored, before `orientation` is applied.
    size: tuple[int, int]
    orientation: int
    #: Whether the last band is tagged as alpha. Many programs tag any fourth band so.
    has_alpha: bool
    #: The value that GDAL uses for pixels with no data.
    no_data: float | None
    #: (N, 3) uint8, if the pixels are indices into it.
    palette: np.ndarray | None
    is_lossy: bool


def is_tiff(path: Path) -> bool:
    try:
        with path.open('rb') as file:
            return file.read(4) in _SIGNATURES
    except OSError as error:
        raise UserError(f'Cannot read {path}: {error.strerror}.') from error


def tiff_header(path: Path) -> TiffHeader:
    with _one_image(path) as series:
        return _header(series)


def decode_tiff(path: Path, keep_indices: bool = False) -> tuple[TiffHeader, np.ndarray]:
    """The header, and the (H, W, bands) pixels in the colours that a viewer shows, not yet turned.

    Args:
        keep_indices: Do not apply a palette.
    """
    with _one_image(path) as series:
        header = _header(series)
        pixels = np.moveaxis(series.asarray(), _image_axes(series), (0, 1))
        pixels = pixels.reshape(*pixels.shape[:2], -1)
        if header.palette is None:
            return header, _colours(pixels, series.keyframe)
        if keep_indices:
            return header, pixels
        return header, _with_extras(header.palette.take(pixels[..., 0], axis=0), pixels[..., 1:])


def _header(series: Any) -> TiffHeader:
    page, no_data = series.keyframe, series.keyframe.tags.valueof(_GDAL_NO_DATA)
    rows, columns = _image_axes(series)
    return TiffHeader(
        (series.shape[rows], series.shape[columns]),
        int(page.tags.valueof(ExifTags.Base.Orientation, 1)),
        page.extrasamples in ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,)),
        float(no_data) if no_data else None,
        _palette(page),
        page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG),
    )


def _image_axes(series: Any) -> tuple[int, int]:
    # tifffile and scikit-image store an (H, W, bands) array as H pages, each of W × bands.
    # They store (bands, H, W) in the same way, so the shape has to tell which it is.
    if series.axes == 'QYX':
        first, second, last = series.shape
        if last < min(first, second) or first == second != last:
            return 0, 1
    return series.axes.index('Y'), series.axes.index('X')


def _palette(page: Any) -> np.ndarray | None:
    if page.photometric != PHOTOMETRIC.PALETTE:
        return None
    colours = page.colormap.T  # 16 bits by the standard, and 8 from some programs
    return (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)


def _colours(pixels: np.ndarray, page: Any) -> np.ndarray:
    if page.bitspersample < 8:
        pixels = pixels.view(np.uint8) * np.uint8(255 // (2**page.bitspersample - 1))
    if page.photometric == PHOTOMETRIC.MINISWHITE and pixels.dtype.kind == 'u':
        return ~pixels
    if page.photometric == PHOTOMETRIC.SEPARATED:
        paper = ~pixels[..., 3:4] / np.float32(np.iinfo(pixels.dtype).max)
        colours = (~pixels[..., :3] * paper).round().astype(pixels.dtype)
        return _with_extras(colours, pixels[..., 4:])
    plain = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)
    if not plain and page.compression != COMPRESSION.JPEG:  # whose decoder gives RGB
        raise ValueError(f'its colours are {page.photometric.name}; save it as RGB')
    return pixels


def _with_extras(colours: np.ndarray, extras: np.ndarray) -> np.ndarray:
    """Put back the channels that followed the file's own colours, such as alpha."""
    return np.dstack([colours, extras]) if extras.size else colours


@contextmanager
def _one_image(path: Path) -> Iterator[Any]:
    """The file's only image. Its thumbnails, overviews and transparency masks do not count."""
    try:
        with TiffFile(path) as file:
            images = [s for s in file.series if not (s.keyframe.is_reduced or s.keyframe.is_mask)]
            series, *others = images or file.series
            # C and S are bands. So is Q, the extra axis of an array that tifffile wrote.
            sizes = zip(series.axes, series.shape, strict=True)
            stack = [size for axis, size in sizes if axis not in 'YXCSQ' and size > 1]
            if others or stack:
                raise UserError(
                    f'{path} holds {int(np.prod(stack)) + len(others)} pages. Save each as a file '
                    'of its own, or if they are bands of one image, save them as its channels.'
                )
            yield series
    except UserError:
        raise
    except Exception as error:  # each codec fails in its own way
        raise UserError(f'Cannot read the image {path}: {error}.') from error
