"""Measure a sample of a data set's images: their bands, their range, and their mean and std."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rdnet_mm.data.alpha import is_transparency
from rdnet_mm.data.bands import (
    USUAL_NO_DATA,
    Bands,
    check_photo,
    describe_pixels,
    has_data,
    thinned,
    value_kind,
)
from rdnet_mm.data.images import open_image, read_image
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

    kept = 4 if np.mean(list(map(_has_data_as_alpha, paths[:: count // 8 + 1]))) > 0.5 else None

    def sample(path: Path, bands: int | None = kept) -> np.ndarray:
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


def _has_data_as_alpha(path: Path) -> bool:
    """Whether a file such as a PNG, which can call a fourth band nothing but alpha, has one."""
    if is_tiff(path):
        return False
    with open_image(path) as image:
        if image.mode != 'RGBA':
            return False
    return not is_transparency(read_image(path, bands=4)[..., -1])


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
    tagged = np.array([tiff_header(path).no_data for path in samples if is_tiff(path)], float)
    marks = {*USUAL_NO_DATA, *tagged[has_data(tagged)].tolist()}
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
    dtype = np.dtype(str(kind.dtype))
    limits = np.finfo(dtype) if dtype.kind == 'f' else np.iinfo(dtype)
    # A mark that borders on the data, as 0 often does, would also hide real pixels.
    gap = (high - low) / 100
    apart = (value for value in marks if not low - gap <= value <= high + gap)
    no_data = sorted(value for value in apart if limits.min <= value <= limits.max)
    bands = Bands(kind.count, kind.dtype, (low, high), no_data, mean)
    return PixelStats(bands, mean, std, len(samples))


def _rounded(value: float) -> float:
    return float(f'{value:.7g}')
