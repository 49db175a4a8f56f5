"""Twins: images that show the same pixels, so that one in training gives away the other."""

import os
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from functools import cache
from io import FileIO
from itertools import compress
from pathlib import Path
from typing import NamedTuple

from rdnet_mm.data.twin_names import Source, copy_sources, tile_sources
from rdnet_mm.outputs import checksum

_SAMPLES, _SAMPLE_BYTES = 4, 1024


class Twins(NamedTuple):
    """Sets of two or more twins, as indices into a list of images."""

    equal: list[list[int]]
    copies: list[list[int]]
    tiles: list[list[int]]
    #: A name for each image, which its twins by name share.
    families: list[Source]


def find_twins(files: Sequence[str], names: Sequence[str], classes: Collection[str] = ()) -> Twins:
    """The twins among `files`. `names` are their paths as far as these say what they are."""
    sources = copy_sources(names)
    scenes = tile_sources(names, sources, classes)
    return Twins(
        equal_files(files),
        sets_by(sources.__getitem__, range(len(names))),
        sets_by(scenes.__getitem__, sorted(scenes)),
        [scenes.get(i, source) for i, source in enumerate(sources)] if scenes else sources,
    )


def equal_files(files: Sequence[str]) -> list[list[int]]:
    """The sets of files with equal bytes. Most differ in size, and are not opened."""
    sizes = list(map(_size, files))
    whole = cache(lambda file: checksum(Path(file)))
    found = []
    for size_set in sets_by(sizes.__getitem__, compress(range(len(files)), sizes)):
        for alike in sets_by(lambda i: _sample(files[i], sizes[i]), size_set):
            found += sets_by(lambda i: whole(files[i]), alike)
    return found


def _size(file: str) -> int:
    try:
        return os.stat(file).st_size  # noqa: PTH116 (a `Path` would triple the time)
    except OSError:  # whoever reads the image reports it
        return 0


def _sample(file: str, size: int) -> Hashable:
    """A hash of a few stretches of a file. Uncompressed images share their size and header."""
    try:
        with FileIO(file) as stream:
            if size <= _SAMPLES * _SAMPLE_BYTES:
                return hash(stream.read(size))
            stretches = []
            for n in range(1, _SAMPLES + 1):
                stream.seek(size * n // (_SAMPLES + 1))
                stretches.append(stream.read(_SAMPLE_BYTES))
            return hash(tuple(stretches))
    except OSError:
        return object()


def sets_by(key: Callable[[int], Hashable], indices: Iterable[int]) -> list[list[int]]:
    """The sets of two or more of `indices` that have one key."""
    firsts: dict[Hashable, int] = {}
    sets: dict[int, list[int]] = {}
    for i in indices:
        if (first := firsts.setdefault(key(i), i)) != i:
            sets.setdefault(first, [first]).append(i)
    return list(sets.values())


def groups(indices: Iterable[int], sets: Iterable[Iterable[int]]) -> list[list[int]]:
    """Partition `indices` so that twins, and twins of twins, are together."""
    group_of = {i: [i] for i in indices}
    for members in sets:
        joined = {id(group_of[i]): group_of[i] for i in members if i in group_of}
        largest, *others = sorted(joined.values(), key=len, reverse=True) or [[]]
        for other in others:
            largest += other
            group_of.update(dict.fromkeys(other, largest))
    return list({id(group): group for group in group_of.values()}.values())
