"""What `predict` is given: files and images in memory, and a name for the results of each file."""

import glob
import logging
import os
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from rdnet_mm.data.alpha import without_alpha
from rdnet_mm.data.files import (
    ANY_SUFFIX,
    IMAGE_SUFFIXES,
    UNREADABLE_SUFFIXES,
    list_files,
    printable,
    unreadable_images,
    with_suffix,
)
from rdnet_mm.data.videos import VIDEO_SUFFIXES
from rdnet_mm.errors import UserError, some

logger = logging.getLogger('rdnet_mm')


def find_images(inputs: Iterable[str | Path]) -> list[Path]:
    """Expand files, folders and globs, in order and without repeats."""
    return find_inputs(inputs, videos=())


def find_inputs(
    inputs: Iterable[str | Path],
    avoid: Collection[Path] = (),
    videos: tuple[str, ...] = VIDEO_SUFFIXES,
) -> list[Path]:
    """`find_images`, but a folder or a glob that has no images gives its videos.

    Args:
        avoid: Resolved paths that a folder or a glob gives only if it has nothing else.
    """
    found: list[str | Path] = []
    for given in inputs:
        path = Path(given).expanduser()
        if path.is_file():
            found.append(path)
            continue
        files = with_suffix(_files_at(path), (*IMAGE_SUFFIXES, *videos, *UNREADABLE_SUFFIXES))
        if avoid:
            files = [file for file in files if Path(file).resolve() not in avoid] or files
        images, clips = with_suffix(files, IMAGE_SUFFIXES), with_suffix(files, videos)
        for reason, names in _left_out(files, clips if images else []).items():
            logger.warning(printable(f'Left out {some(names)}: {reason}.'))
        if not (images or clips):
            raise UserError(f'{given} is not an image, and holds or matches none.')
        found += images or clips
    return list(dict.fromkeys(Path(os.path.abspath(path)) for path in found))  # noqa: PTH100


def _files_at(pattern: Path) -> list[str]:
    matched = glob.glob(str(pattern), recursive=True)  # noqa: PTH207 (it takes absolute patterns)
    files: list[Path] = []
    for path in [pattern] if pattern.is_dir() else sorted(map(Path, matched)):
        files += [path / name for name in list_files(path, ANY_SUFFIX)] if path.is_dir() else [path]
    return list(map(str, files))


def _left_out(files: list[str], clips: list[str]) -> dict[str, list[str]]:
    """The names by reason."""
    names = {'a video among images is predicted only if you name it': clips} if clips else {}
    for file in unreadable_images(files):
        names.setdefault(file.reason, []).append(file.name)
    return names


def pixels_of(image: Any, bands: int | None, ignore_exif: bool = False) -> np.ndarray:
    """An array or a PIL image as (H, W, bands), as `read_image` would give it from a file.

    Args:
        bands: How many the model takes. None for a model of photos.
    """
    if isinstance(image, Image.Image):
        return _pil_pixels(image if ignore_exif else ImageOps.exif_transpose(image), bands)
    if not isinstance(image, np.ndarray):
        raise UserError(
            f'Cannot predict on a {type(image).__name__}. Give a path, a PIL image, or a NumPy '
            'array of shape (height, width, bands).'
        )
    if image.ndim not in (2, 3) or not image.size or image.dtype.kind not in 'uif':
        raise UserError(
            f'The array is {image.dtype} of shape {image.shape}. Give numbers of shape '
            '(height, width, bands), or (height, width) for one band.'
        )
    pixels, counts = np.atleast_3d(image), (1, 3, 4, bands)
    if image.ndim == 3 and len(image) in counts and image.shape[2] not in counts:
        raise UserError(
            f'The array has the shape {image.shape}, with its bands first. They must come last: '
            'pass `array.transpose(1, 2, 0)`.'
        )
    if not bands:
        _require_photo(pixels)
    return pixels


def _require_photo(pixels: np.ndarray) -> None:
    if (count := pixels.shape[2]) not in (1, 3):
        hint = ' If the fourth is alpha, pass `array[..., :3]`.' * (count == 4)
        raise UserError(f'The array has {count} bands, and this model takes RGB or grey.{hint}')
    if pixels.dtype not in (np.uint8, np.uint16):
        low, high = pixels.min(), pixels.max()
        scaled = '(array * 255).round()' if high <= 1 else 'array'
        fix = f"Pass `{scaled}.astype('uint8')`."
        if not 0 <= low <= high <= 255:
            fix = 'Pass the image as it was before it was normalised.'
        raise UserError(
            f'The array is {pixels.dtype} from {low:g} to {high:g}, and this model takes uint8 '
            f'from 0 to 255. {fix}'
        )


def _pil_pixels(image: Any, bands: int | None) -> np.ndarray:
    if image.mode not in ('L', 'I', 'F') and not image.mode.startswith('I;16'):
        is_transparent = image.mode in ('RGBA', 'LA', 'PA') or 'transparency' in image.info
        image = image.convert('RGBA' if is_transparent else 'RGB')
    pixels = np.atleast_3d(np.array(image))
    pixels = pixels.astype(pixels.dtype.newbyteorder('='), copy=False)
    return without_alpha(pixels) if pixels.shape[2] == 4 != bands else pixels


def result_names(images: list[Path]) -> dict[Path, str]:
    """Each path relative to the common folder, without its suffix unless two names would clash."""
    root = os.path.commonpath([image.parent for image in images])
    whole = {image: image.relative_to(root).as_posix() for image in images}
    stems = {image: name.removesuffix(image.suffix) for image, name in whole.items()}
    taken = Counter(name.lower() for name in [*stems.values(), *whole.values()])
    return {
        image: stem if taken[stem.lower()] == 1 else whole[image] for image, stem in stems.items()
    }
