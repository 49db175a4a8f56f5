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
        images = [
            image
            for match in matches
            for image in ([match / f for f in list_files(match)] if match.is_dir() else [match])
            if image.suffix.lower() in IMAGE_SUFFIXES
        ]
        if not images:
            raise UserError(f'{given} is not an image, and holds or matches none.')
        found += images
    return list(dict.fromkeys(Path(os.path.abspath(path)) for path in found))  # noqa: PTH100


def result_names(images: list[Path]) -> dict[Path, str]:
    """Each image's path below their shared folder. The suffix stays only to tell two apart."""
    root = os.path.commonpath([image.parent for image in images])
    whole = {image: image.relative_to(root).as_posix() for image in images}
    stems = {image: name.removesuffix(image.suffix) for image, name in whole.items()}
    taken = Counter(name.lower() for name in [*stems.values(), *whole.values()])
    return {
        image: stem if taken[stem.lower()] == 1 else whole[image] for image, stem in stems.items()
    }
