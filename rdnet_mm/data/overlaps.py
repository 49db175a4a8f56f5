"""Find the images of one split that another split gives away."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from rdnet_mm.data.files import printable
from rdnet_mm.data.splits import without_split_words
from rdnet_mm.data.twins import find_twins, sets_by
from rdnet_mm.errors import some

_WORDS = {'train': 'training', 'val': 'validation'}
_KINDS = {
    'same': 'the same files as {} images',
    'equal': 'equal in content to {} images',
    'copy': 'copies or augmentations of the same picture as {} images, going by their names',
    'tile': 'tiles of the same scene as {} images, going by their names',
}


class Overlap(NamedTuple):
    """The images of `split` that have twins of one `kind` in `other`. As text, it says so."""

    split: str
    other: str
    #: 'same', 'equal', 'copy' or 'tile'. An image counts for the first that applies.
    kind: str
    #: Each such image, with one of its twins.
    pairs: list[tuple[str, str]]
    #: How many images `split` has.
    total: int

    def __str__(self) -> str:
        split, other = (_WORDS.get(name, name) for name in (self.split, self.other))
        examples = some([a if a == b else f'{a} (like {b})' for a, b in self.pairs], 2)
        return printable(
            f'{len(self.pairs):,} of the {self.total:,} {split} images are '
            f'{_KINDS[self.kind].format(other)}: {examples}. The {split} score will be too high.'
        )


class Mislabelled(NamedTuple):
    """Pairs of equal files that are in two classes. As text, it says so."""

    pairs: list[tuple[str, str]]

    def __str__(self) -> str:
        examples = some([f'{a} (like {b})' for a, b in self.pairs], 2)
        return printable(f'{len(self.pairs):,} image(s) are also in another class: {examples}.')


def find_overlaps(
    splits: Mapping[str, Iterable[str]],
    root: Path = Path(),
    classes: Mapping[str, str] | None = None,
) -> list[Overlap | Mislabelled]:
    """The overlaps between each split and those before it.

    Args:
        splits: The images of 'train', 'val' and 'test', absolute or relative to `root`. A test
            split that is the validation split again is not an overlap.
        classes: A classifier's class for each image, to find equal files in two classes.
    """
    images = {split: list(dict.fromkeys(paths)) for split, paths in splits.items()}
    if set(images.get('test', ())) == set(images.get('val', ())):
        images.pop('test', None)
    paths = [path for own in images.values() for path in own]
    owners = [split for split, own in images.items() for _ in own]
    root = root.absolute()
    files = [os.path.normpath(os.path.join(root, path)) for path in paths]  # noqa: PTH118
    folders, names = _folders_and_names(files)
    twins = find_twins(files, names, {*(classes or {}).values()})

    def is_renumbered(members: list[int]) -> bool:
        """`train/0.png` beside `val/0.png` shows that each split has numbers of its own."""
        first: dict[str, str] = {}
        return any(first.setdefault(names[i], folders[i]) != folders[i] for i in members)

    # Files that are equal do not show that, so they stand as one.
    doubles = {i for members in twins.equal for i in members[1:]}
    by_kind = {
        'same': sets_by(files.__getitem__, range(len(files))),
        'equal': twins.equal,
        **{
            kind: [s for s in sets if not is_renumbered([i for i in s if i not in doubles])]
            for kind, sets in (('copy', twins.copies), ('tile', twins.tiles))
        },
    }
    found: list[Overlap | Mislabelled] = []
    for other, split in combinations(images, 2):
        counted: set[int] = set()
        for kind, sets in by_kind.items():
            new = {i: j for i, j in _across(sets, owners, split, other) if i not in counted}
            counted.update(new)
            if pairs := sorted((paths[i], paths[j]) for i, j in new.items()):
                found.append(Overlap(split, other, kind, pairs, len(images[split])))
    if classes:
        pairs = [(paths[i], paths[first]) for first, *others in twins.equal for i in others]
        if pairs := sorted({(a, b) for a, b in pairs if classes.get(a) != classes.get(b)}):
            found.append(Mislabelled(pairs))
    return found


def _folders_and_names(files: Sequence[str]) -> tuple[list[str], list[str]]:
    """Each file's folder, and its path without the words by which the splits' folders differ."""
    parts = [file.replace(os.sep, '/').rpartition('/') for file in files]
    neutral = cache(without_split_words)
    folders = [folder for folder, _, _ in parts]
    # Where the data is kept says nothing of it.
    start = len(os.path.commonpath(set(folders))) if folders else 0
    return folders, [f'{neutral(folder[start:])}/{name}' for folder, _, name in parts]


def _across(
    sets: Iterable[list[int]], owners: Sequence[str], split: str, other: str
) -> Iterator[tuple[int, int]]:
    """Each image of `split` that shares a set with an image of `other`, and that image."""
    for members in sets:
        if (twin := next((i for i in members if owners[i] == other), None)) is not None:
            yield from ((i, twin) for i in members if owners[i] == split)
