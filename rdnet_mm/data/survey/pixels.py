"""Measure a sample of a data set's images: their bands, their range, and their mean and std."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rdnet_mm.data.bands import (
    USUAL_NO_DATA,
    Bands,
    check_photo,
    describe_pixels,
    has_data,
    thinned,
    value_kind,
)
from rdnet_mm.data.images import read_image
from rdnet_mm.data.parallel import parallel_map
from rdnet_mm.data.tiff import is_tiff, tiff_header
from rdnet_mm.errors import UserError

MOST_IMAGES, MOST_PIXELS = 64, 2**28


@dataclass(frozen=True)
class PixelStats:
    """Images that are not 8-bit photos, as measured on `images` of them."""

    bands: Bands
    mean: list[float]
    std: list[float]
    images: int


def measure_pixels(paths: Sequence[Path], pixels_each: int) -> PixelStats | None:
    """The statistics of an even sample of `paths`, or None if they are ordinary photos."""
    count = min(len(paths), MOST_IMAGES, max(MOST_PIXELS // pixels_each, 2))
    paths = [paths[i] for i in np.linspace(0, len(paths) - 1, count).round().astype(int)]
    if all(path.suffix.lower() in ('.jpg', '.jpeg') for path in paths):
        return None
    threads = int(np.clip(2**26 // pixels_each, 0, 8))

    def sample(path: Path, bands: int | None = None) -> np.ndarray:
        return thinned(read_image(path, bands=bands)).copy()

    read = parallel_map(sample, paths, threads) if threads else map(sample, paths)
    samples = dict(zip(paths, read, strict=True))
    fullest = max(paths, key=lambda path: samples[path].shape[2])
    bands = samples[fullest].shape[2]
    if bands in (1, 3) and any(pixels.dtype == np.uint8 for pixels in samples.values()):
        _check_photos(samples)
        return None
    for path in paths:
        if samples[path].shape[2] != bands:  # a band that is tagged as alpha may be blank here
            samples[path] = sample(path, bands)
        kinds = {value_kind(samples[each].dtype) for each in (path, fullest)}
        if len(kinds) > 1 or {samples[path].shape[2], bands} not in ({bands}, {1, 3}):
            raise _unlike(samples, path, fullest)
    return _statistics(samples, Bands(bands, str(samples[fullest].dtype)))


def _check_photos(samples: dict[Path, np.ndarray]) -> None:
    """Among 8-bit photos there may be 16-bit ones, if they use their whole range."""
    photo = next(path for path, pixels in samples.items() if pixels.dtype == np.uint8)
    for path, pixels in samples.items():
        try:
            check_photo(pixels, path)
        except UserError as error:
            raise _unlike(samples, path, photo) from error


def _unlike(samples: dict[Path, np.ndarray], *paths: Path) -> UserError:
    one, other = (
        f'{p} has {describe_pixels(samples[p].shape[2], samples[p].dtype)}' for p in paths
    )
    return UserError(f'{one}, but {other}. Save all the images with the same bands and scale.')


def _statistics(samples: dict[Path, np.ndarray], kind: Bands) -> PixelStats:
    rows = [np.broadcast_to(s, (*s.shape[:2], kind.count)) for s in samples.values()]
    tagged = {tiff_header(path).no_data for path in samples if is_tiff(path)}
    # A tag of 0 would also hide real pixels, and a value so near the rest does no harm.
    marks = {*USUAL_NO_DATA, *(value for value in tagged if value and 255 < abs(value) < 1e30)}
    mean, std, lows, highs = [], [], [], []
    for band in range(kind.count):
        values = np.concatenate([pixels[..., band].ravel() for pixels in rows])
        values = values[has_data(values, list(marks))].astype(float)
        values = values if values.size else np.zeros(1)
        mean.append(_rounded(values.mean()))
        std.append(_rounded(values.std()) or 1.0)
        lows.append(values.min())
        highs.append(values.max())
    low, high = _rounded(min(lows)), _rounded(max(highs))
    dtype = np.dtype(kind.dtype)
    limits = np.finfo(dtype) if dtype.kind == 'f' else np.iinfo(dtype)
    no_data = sorted(v for v in marks if not low <= v <= high and limits.min <= v <= limits.max)
    bands = Bands(kind.count, kind.dtype, (low, high), no_data, mean)
    return PixelStats(bands, mean, std, len(samples))


def _rounded(value: float) -> float:
    return float(f'{value:.7g}')
