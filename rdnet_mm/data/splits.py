"""Decide which images are for training, validation and testing."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from rdnet_mm.data.files import LeftOut, folder_of, text_key
from rdnet_mm.data.split_record import Side, read_record, write_record
from rdnet_mm.data.split_sides import VAL_SHARE, first_sides, later_sides
from rdnet_mm.data.twins import find_twins
from rdnet_mm.errors import UserError

_SPLIT = re.compile(
    r'(?<![a-z])(?:(train)(?:ing)?|e?(val)(?:id|idation|uation)?|(test)(?:ing)?)(?:annot|(?![a-z]))'
)


@lru_cache(maxsize=2**12)
def split_in(path: str) -> str | None:
    """'train', 'val' or 'test', if `path` holds that word: `val2017`, `TestSet/images`.

    If several parts of the path match, an exact name (`val`) beats one that only contains the word
    (`val2017`). After that, the deepest part wins.
    """
    parts = _words(path).split('/')[::-1]
    matches = chain(map(_SPLIT.fullmatch, parts), map(_SPLIT.search, parts))
    # Each of the three words has a group in the pattern, and only one group can match.
    return next((match[1] or match[2] or match[3] for match in matches if match), None)


def folder_split(path: str) -> str | None:
    return split_in(folder_of(path))


def without_split_words(folder: str) -> str:
    """What the folders of all splits have in common: `2017` for `train2017` and `val2017`."""
    return _SPLIT.sub('', _words(folder))


def _words(path: str) -> str:
    return re.sub(r'(?<=[a-z])(?=[A-Z])', '_', path).lower()


def held_out(names: Iterable[str], seed: int = 0) -> set[str]:
    """The fifth of `names` that a config with no record validates on. It knows nothing of twins."""
    ranked = sorted(names, key=lambda n: hashlib.sha256(f'{seed}:{text_key(n)}'.encode()).digest())
    return set(ranked[: max(round(len(ranked) * VAL_SHARE), 1)]) if len(ranked) > 1 else set()


#: As `drawn`, asks for a new draw.
FRESH = ''


class DrawnSplit(NamedTuple):
    val: set[str]
    left_out: list[LeftOut]
    #: The value of `drawn` that a config keeps, to repeat this draw.
    record: str


def draw_split(
    root: Path,
    images: Sequence[str],
    seed: int,
    drawn: str | None,
    classes: Sequence[str] | None = None,
) -> DrawnSplit:
    """Hold out about a fifth of `images`, which are relative to `root`, keeping twins together.

    The images of an earlier draw keep their sides. If there are no others, no file is opened.

    Args:
        drawn: `FRESH`, an earlier draw's `record`, or None for a config that has no record.
        classes: Each image's class, to hold out a fifth of each.
    """
    labelled = list(zip(images, classes or [''] * len(images), strict=True))
    if drawn is None:
        by_class = defaultdict(list)
        for image, name in labelled:
            by_class[name].append(image)
        return DrawnSplit({i for own in by_class.values() for i in held_out(own, seed)}, [], FRESH)

    class_of = dict(labelled)
    images = sorted(class_of, key=text_key)
    sides = read_record(drawn, images, seed) if drawn else {}
    if len(sides) < len(images):
        files = [os.path.join(root, image) for image in images]  # noqa: PTH118 (for speed)
        twins = find_twins(files, images, set(class_of.values()))
        if sides:
            sides = later_sides(twins, sides, seed)
        else:
            sides = first_sides(twins, images, list(map(class_of.__getitem__, images)), seed)
        drawn = write_record(images, [sides[i] for i in range(len(images))], seed)
    reason = 'it would put twins in both training and validation'
    return DrawnSplit(
        {images[i] for i, side in sides.items() if side == Side.VAL},
        [
            LeftOut('file', image, reason)
            for i, image in enumerate(images)
            if sides[i] == Side.NEITHER
        ],
        drawn,
    )


class Splits(NamedTuple):
    #: There is always 'train' and 'val', and there is 'test' if that is not used for validation.
    images: dict[str, list[str]]
    #: The split that 'val' came from, or None if it was drawn.
    source: str | None
    #: The data set argument that gives these splits again.
    drawn: str | None
    left_out: list[LeftOut]


def assign_splits(
    root: Path,
    images: Sequence[str],
    given: Mapping[str, str | None],
    seed: int,
    drawn: str | None,
    classes: Mapping[str, str] | None = None,
) -> Splits:
    """Follow the splits that are `given`, if they have one to validate on, or else draw one.

    Args:
        classes: Each image's class, to draw a fifth of each.
    """
    splits: dict[str, list[str]] = {'train': [], 'val': []}
    source = val_split(map(given.get, images))
    if source and not (source == 'test' and _is_test_added(images, given, seed, drawn)):
        for image in images:
            split = given.get(image) or 'train'
            splits.setdefault('val' if split == source else split, []).append(image)
        return Splits(splits, source, drawn, [])
    if source:
        splits['test'] = [image for image in images if given.get(image) == 'test']
        images = [image for image in images if given.get(image) != 'test']
    names = [classes[image] for image in images] if classes else None
    val, left_out, record = draw_split(root, images, seed, drawn, names)
    dropped = {entry.name for entry in left_out}
    for image in images:
        if image not in dropped:
            splits['val' if image in val else 'train'].append(image)
    return Splits(splits, None, record, left_out)


def _is_test_added(
    images: Sequence[str], given: Mapping[str, str | None], seed: int, drawn: str | None
) -> bool:
    """Whether the test images came after a draw, whose validation images must then stay put."""
    recorded = read_record(drawn, images, seed) if drawn else {}
    are_known: dict[bool, list[bool]] = {True: [], False: []}
    for i, image in enumerate(images):
        are_known[given.get(image) == 'test'].append(i in recorded)
    # A record takes a few new images for its own, so single matches say nothing.
    return fmean(are_known[True]) < 0.01 < fmean(are_known[False])


def val_split(splits: Iterable[str | None]) -> str | None:
    """The split to validate on: 'val', or else 'test'. None means to hold out training images."""
    found = set(splits)
    trainable = bool(found - {'val', 'test'})
    return next((name for name in ('val', 'test') if name in found and trainable), None)


def choose_splits(
    asked: str, found: Collection[str], source: str | None, root: Path
) -> tuple[list[str], str]:
    """The splits of a folder that a data set should load, and a description of them for the log.

    Args:
        asked: 'train', 'val', 'test' or 'all'.
        source: The split that 'val' came from, or None if it was held out from training.
    """
    if asked == 'all':
        return list(found), f'all the labelled images in {root}'
    if asked in ('val', source):
        return ['val'], f'the {source} split of {root}' if source else describe_drawn(root)
    if asked not in found:
        raise UserError(
            f'{root} has no labelled {asked} split. Give `test` `--split val` or `--split all`.'
        )
    return [asked], f'the {asked} split of {root}'


def describe_drawn(source: str | Path) -> str:
    return f'the fifth of {source} that is drawn for validation; `--split all` scores all of it'
