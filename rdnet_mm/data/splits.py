"""Decide which images are for training, validation and testing."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from rdnet_mm.data.files import LeftOut, text_key
from rdnet_mm.errors import UserError

VAL_SHARE = 0.2
_SPLIT = re.compile(
    r'(?<![a-z])(?:(train)(?:ing)?|e?(val)(?:id|idation|uation)?|(test)(?:ing)?)(?:annot|(?![a-z]))'
)


@lru_cache(maxsize=2**12)
def split_in(path: str) -> str | None:
    """'train', 'val' or 'test', if `path` holds that word: `val2017`, `TestSet/images`.

    If several parts of the path match, an exact name (`val`) beats one that only contains the word
    (`val2017`). After that, the deepest part wins.
    """
    parts = re.sub(r'(?<=[a-z])(?=[A-Z])', '_', path).lower().split('/')[::-1]
    matches = chain(map(_SPLIT.fullmatch, parts), map(_SPLIT.search, parts))
    # Each of the three words has a group in the pattern, and only one group can match.
    return next((match[1] or match[2] or match[3] for match in matches if match), None)


def held_out(names: Iterable[str], seed: int = 0) -> set[str]:
    """A fifth of `names` for validation: the same fifth on any machine and in any order."""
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
    """Hold out about a fifth of `images`, which are relative to `root`.

    Args:
        drawn: `FRESH`, an earlier draw's `record`, or None for a config that has no record.
        classes: Each image's class, to hold out a fifth of each.
    """
    groups = defaultdict(list)
    for image, name in zip(images, classes or [''] * len(images), strict=True):
        groups[name].append(image)
    return DrawnSplit({image for own in groups.values() for image in held_out(own, seed)}, [], '-')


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
