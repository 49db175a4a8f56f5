"""Pixels of any depth and any number of bands: what a config expects, and how to show them."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, sqrt

import numpy as np

from rdnet_mm.data.tiles import chunks
from rdnet_mm.errors import UserError

_USE_NEW = (
    'If all your images are like it, `rdnet-mm new` writes a config that keeps their data. '
    'If not, save it as the others are saved.'
)
#: What GIS files use for "no data" when they do not say so.
USUAL_NO_DATA = -9999, -32767, -32768, -99999
#: Floats of this size stand for "no data", as the lowest float32 does in GIS files.
_HUGE = 1e30


def thinned(pixels: np.ndarray, most: int = 2**16) -> np.ndarray:
    """An even grid of about `most` of the pixels, for statistics that take the same time always."""
    step = ceil(sqrt(pixels.shape[0] * pixels.shape[1] / most))
    return pixels[::step, ::step]


def white(dtype: np.dtype) -> int:
    return int(np.iinfo(dtype).max) if dtype.kind in 'iu' else 1


def has_data(pixels: np.ndarray, no_data: Sequence[float] = ()) -> np.ndarray:
    """Booleans in the shape of `pixels`: False for NaN, infinity and the values of `no_data`."""
    valid = np.ones(pixels.shape, bool)
    if pixels.dtype.kind == 'f':
        valid = abs(pixels) < min(_HUGE, float(np.finfo(pixels.dtype).max))
    for value in no_data:
        valid &= pixels != value
    return valid


def value_kind(dtype: np.dtype | str) -> str:
    """Files of one kind can share a scale, as int16 and uint16 do."""
    dtype = np.dtype(dtype)
    return 'float' if dtype.kind == 'f' else '8-bit' if dtype == np.uint8 else 'integer'


def describe_pixels(bands: int, dtype: np.dtype | str) -> str:
    return f'{bands} band{"s" * (bands > 1)} of {dtype}'


def check_photo(pixels: np.ndarray, name: object) -> None:
    """Raise unless `as_photo` keeps the bands and the contrast of (H, W, bands) `pixels`."""
    if pixels.shape[2] not in (1, 3) or pixels.dtype not in (np.uint8, np.uint16):
        raise UserError(
            f'{name} has {describe_pixels(pixels.shape[2], pixels.dtype)}, and this config reads '
            f'8-bit photos, so data would be lost. {_USE_NEW}'
        )
    if pixels.dtype == np.uint16 and ((sample := thinned(pixels)) % 257).any():
        low, high = np.percentile(sample, (0.1, 99.9))  # a few hot pixels are not contrast
        low, high = (low, high) if high > low else (sample.min(), sample.max())
        if 0 < high - low < 2**14:
            raise UserError(
                f'{name} is a 16-bit image with values from {low:.0f} to {high:.0f}. This config '
                f'reads 8-bit photos, and would flatten those to {int(low) >> 8} to '
                f'{int(high) >> 8}. {_USE_NEW}'
            )


def as_photo(pixels: np.ndarray) -> np.ndarray:
    """(H, W, 3) uint8 from grey or RGB pixels of 8 or 16 bits."""
    if pixels.dtype == np.uint16:
        pixels = (pixels >> 8).astype(np.uint8)
    return pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else pixels


@dataclass(frozen=True)
class Bands:
    """The images of a data set that are not 8-bit photos.

    Attributes:
        value_range: The lowest and the highest value that were seen.
        no_data: Values that mark missing pixels. NaN and infinity always do.
        fill: For each band, the value that takes the place of missing pixels.
    """

    count: int
    dtype: str | None = None
    value_range: Sequence[float] | None = None
    no_data: Sequence[float] = ()
    fill: Sequence[float] = (0,)

    def check(self, pixels: np.ndarray, name: object) -> None:
        """Raise if `pixels` have other bands, or are on another scale."""
        found, dtype = describe_pixels(pixels.shape[2], pixels.dtype), self.dtype or pixels.dtype
        fix = 'Save it as the training images are saved.'
        if not self._has_bands(pixels) or value_kind(pixels.dtype) != value_kind(dtype):
            wanted = describe_pixels(self.count, dtype)
            raise UserError(f'{name} has {found}, and this config reads {wanted}. {fix}')
        sample = thinned(pixels)
        values = sample[has_data(sample, self.no_data)].astype(float)
        if not self.value_range or not values.size:
            return
        (low, high), span = self.value_range, np.ptp(self.value_range)
        # Low contrast alone is no sign of another scale: a tile may show calm water or a plain.
        is_fraction = pixels.dtype.kind == 'f' and np.percentile(abs(values), 99) <= 1
        is_flattened = is_fraction and np.ptp(values) > 0 and np.abs(self.fill).min() > 30
        if is_flattened or not low - 10 * span <= np.median(values) <= high + 10 * span:
            raise UserError(
                f'{name} has values from {values.min():g} to {values.max():g}, and this config '
                f'is for values from {low:g} to {high:g}. {fix} If it is, remove `value_range` '
                'from the config.'
            )

    def convert(self, pixels: np.ndarray) -> np.ndarray:
        """(H, W, count) float32 in the file's own units, or uint8 if that loses nothing."""
        if pixels.shape[2] != self.count:  # a grey image, stored with one channel or with three
            pixels = pixels[..., :1].repeat(self.count, axis=2)
        if pixels.dtype == np.uint8 and not self.no_data:
            return np.ascontiguousarray(pixels)
        with np.errstate(over='ignore'):  # the lowest float64 marks missing pixels
            values = pixels.astype(np.float32, order='C')
        if not (valid := has_data(pixels, self.no_data)).all():
            np.copyto(values, np.array(self.fill, np.float32), where=~valid)
        return values

    def _has_bands(self, pixels: np.ndarray) -> bool:
        counts = {pixels.shape[2], self.count}
        return len(counts) == 1 or (counts == {1, 3} and is_grey(pixels))


def is_grey(pixels: np.ndarray) -> bool:
    sample = thinned(pixels)
    return pixels.shape[2] in (1, 3) and bool((sample == sample[..., :1]).all())


def displayable(pixels: np.ndarray, rows: slice = slice(None)) -> np.ndarray:
    """An (H, W, 3) uint8 picture of any (H, W, bands) pixels.

    An 8-bit photo stays as it is. Otherwise each band's contrast is stretched, and the bands are
    averaged into red, green and blue in turn, so that every one of them shows.

    Args:
        rows: Give only these rows, with the contrast of the whole image.
    """
    count = pixels.shape[2]
    if pixels.dtype == np.uint8 and count in (1, 3):
        return as_photo(pixels[rows])
    sample, pixels = thinned(pixels).reshape(-1, count), pixels[rows]
    # An integer type's extremes are saturated or missing pixels, and would take all the contrast.
    top = white(pixels.dtype)
    marks = (*USUAL_NO_DATA, *((top, -top - 1) if top > 255 else ()))
    bands = (band[has_data(band, marks)].astype(float) for band in sample.T)
    low, high = np.array([_contrast_limits(band) for band in bands], np.float32).T
    mixing = np.zeros((count, 3), np.float32)
    turns = np.arange(max(count, 3))
    mixing[turns % count, turns % 3] = 1
    mixing *= 255 / mixing.sum(axis=0)
    picture = np.empty((*pixels.shape[:2], 3), np.uint8)
    for strip in chunks(len(pixels), pixels.shape[1] * count):  # keeps a huge image out of float32
        levels = (pixels[strip].clip(low, high) - low) / (high - low)
        picture[strip] = (np.nan_to_num(levels) @ mixing).round()
    return picture


def _contrast_limits(values: np.ndarray) -> tuple[float, float]:
    if not values.size:
        return 0, 1
    low, high = np.percentile(values, (0.1, 99.9))
    return (low, high) if high > low else (values.min(), max(values.max(), 2 * abs(low) + 1))
