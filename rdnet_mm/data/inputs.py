"""The images that `predict` is given, and a distinct name for the results of each."""

import glob
import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from rdnet_mm.data.files import IMAGE_SUFFIXES, list_files
from rdnet_mm.errors import UserError


def find_images(inputs: Iterable[str | Path]) -> list[Path]:
    """Expand files, folders and globs, in order and without repeats."""
    found: list[Path] = []
    for given in inputs:
        path = Path(given).expanduser()
        if path.is_file():
            found.append(path)
            continue
        matched = glob.glob(str(path), recursive=True)  # noqa: PTH207 (it takes absolute patterns)
        matches = [path] if path.is_dir() else sorted(map(Path, matched))
        images = [image for match in matches for image in _images_at(match)]
        if not images:
            raise UserError(f'{given} is not an image, and holds or matches none.')
        found += images
    return list(dict.fromkeys(Path(os.path.abspath(path)) for path in found))  # noqa: PTH100


def _images_at(path: Path) -> list[Path]:
    files = [path / name for name in list_files(path)] if path.is_dir() else [path]
    return [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]


def result_names(images: list[Path]) -> dict[Path, str]:
    """Each path relative to the common folder, without its suffix unless two names would clash."""
    root = os.path.commonpath([image.parent for image in images])
    whole = {image: image.relative_to(root).as_posix() for image in images}
    stems = {image: name.removesuffix(image.suffix) for image, name in whole.items()}
    taken = Counter(name.lower() for name in [*stems.values(), *whole.values()])
    return {
        image: stem if taken[stem.lower()] == 1 else whole[image] for image, stem in stems.items()
    }
