"""Splits given as lists of images: `train.txt` and `val.txt`, VOC's `ImageSets`, YOLO's lists."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from rdnet_mm.data.files import (
    IMAGE_SUFFIXES,
    LeftOut,
    leave_out,
    read_lines,
    text_key,
    with_suffix,
)
from rdnet_mm.data.splits import folder_split, split_in
from rdnet_mm.errors import UserError, some

#: The lists of each split, relative to the data set's root.
Lists = Mapping[str, Sequence[str]]
UNLISTED = 'no split lists it'

_LIST = re.compile(
    r'(trainval|train(?:ing)?|val(?:id|idation)?|test(?:ing)?)(?:[_-]?(?:list|files|set|\d{4}))?\.txt'
)
_SEPARATOR = re.compile(r'[\s,;]+')


class ListedSplits(NamedTuple):
    #: 'train', 'val' or 'test' for each image that is listed, in the order of the images.
    splits: dict[str, str]
    left_out: list[LeftOut]


def find_lists(root: Path, files: Sequence[str], image_set: str = 'Main') -> Lists:
    """The lists among `files` that give a training split and another one. Empty if there are none.

    Args:
        image_set: The folder of VOC's `ImageSets` to prefer: 'Main' or 'Segmentation'.
    """
    folders: dict[str, dict[str, str]] = defaultdict(dict)
    for file in with_suffix(files, ('.txt',)):
        folder, _, name = file.rpartition('/')
        if (match := _LIST.fullmatch(name.lower())) and read_lines(root / file):
            # `train.txt` sorts before `train_list.txt`, and so wins.
            folders[folder].setdefault(split_in(match[1]) or 'trainval', file)
    for lists in folders.values():
        if both := lists.pop('trainval', None):
            lists.setdefault('train', both)
    usable = [folder for folder, lists in folders.items() if 'train' in lists and len(lists) > 1]
    # A devkit has a folder of lists for each year, and all of them count.
    for name in image_set, 'Main':
        if chosen := [f for f in usable if f'/{f}'.endswith(f'/ImageSets/{name}')]:
            break
    else:
        top = min(map(_depth, usable), default=0)
        chosen = [folder for folder in usable if _depth(folder) == top]
        if len(chosen) > 1:
            raise UserError(
                f'{root} has lists of splits in each of {some(chosen)}. '
                'Copy the ones to use to the top of the folder.'
            )
    found = defaultdict(list)
    for folder in chosen:
        for split, file in folders[folder].items():
            found[split].append(file)
    return dict(found)


def first_release_lists(root: Path) -> Lists:
    """The lists that a segmentation config of the first release follows. It ignores any others."""
    for folder in 'ImageSets/Segmentation/', '':
        lists = {split: [f'{folder}{split}.txt'] for split in ('train', 'val')}
        if all((root / file).is_file() for [file] in lists.values()):
            return lists
    return {}


def read_lists(root: Path, lists: Lists, images: Sequence[str]) -> ListedSplits:
    """Look up each entry of `lists` among `images`, which should include the unlabelled ones.

    An image in several lists goes to validation if that lists it, and otherwise to training.
    """
    lines = {file: read_lines(root / file) for files in lists.values() for file in files}
    index = ImageIndex(images, chain(*lines.values()))
    owners: dict[str, tuple[str, str]] = {}
    left_out = []
    for split in 'val', 'train', 'test':
        for file in lists.get(split, ()):
            listed, missing = index.look_up(lines[file], file, split)
            # Benchmarks list their test images, but hand them out separately.
            if missing and split == 'test' and 'val' in lists and not listed:
                left_out.append(LeftOut('file', file, 'none of the images that it lists is there'))
            elif missing:
                raise UserError(
                    f'{root / file} lists {some([repr(line) for line in missing])}, but {root} has '
                    'no such image. Add the images, or remove those lines.'
                )
            for image in listed:
                owner, other = owners.setdefault(image, (split, file))
                if owner != split:
                    reason = f'{file} overlaps {other}, so it counts for {other} only'
                    left_out.append(LeftOut('file', image, reason))
    left_out += leave_out((image for image in images if image not in owners), UNLISTED)
    return ListedSplits({i: owners[i][0] for i in images if i in owners}, left_out)


class ImageIndex:
    """Finds an image by the longest ending of its path that an entry shares.

    Args:
        lines: All the entries that will be looked up.
    """

    def __init__(self, images: Sequence[str], lines: Iterable[str] = ()) -> None:
        entries = (_parts(next(_readings(line))) for line in lines)
        self.written = {parts[i:] for parts in entries for i in range(len(parts) - 1)}
        self.by_ending: dict[str, list[str]] = defaultdict(list)
        self.folders: set[tuple[str, ...]] = set()
        for image in images:
            parts = _parts(image)
            for i in range(len(parts)):
                self.by_ending['/'.join(parts[i:])].append(image)
                self.folders.add(parts[:i])

    def look_up(self, lines: list[str], file: str, split: str) -> tuple[list[str], list[str]]:
        """The images that a list names, and its lines that name none."""
        listed, missing = [], []
        for line in lines:
            found = next(filter(None, (self.find(e, file, split) for e in _readings(line))), [])
            if len(found) > 1:
                raise UserError(
                    f'{line!r} in {file} may be any of {some(found)}. '
                    'Write its folder and suffix too.'
                )
            listed += found
            if not found and not line.startswith('#'):
                missing.append(line)
        return listed, missing

    def find(self, entry: str, file: str, split: str | None) -> list[str]:
        """The images that `entry` may mean. The `file` that it is in and its `split` break ties."""
        parts = _parts(entry)
        for dropped in range(len(parts)):
            if found := self.by_ending.get('/'.join(parts[dropped:])):
                break
        else:
            return []
        beside = f'/{file}'.rpartition('/')[0].partition('/ImageSets')[0]
        name = text_key(entry).rpartition('/')[2]
        preferences: list[Callable[[str], bool]] = [
            lambda image: f'/{image}'.startswith(f'{beside}/'),
            lambda image: dropped + image.count('/') + 1 == len(parts) and len(parts) > 1,
            lambda image: split is not None and folder_split(image) == split,
            lambda image: text_key(image).rpartition('/')[2] == name,
        ]
        for prefer in preferences if len(found) > 1 else ():
            found = list(filter(prefer, found)) or found
        return [image for image in found if not (dropped and self._differs(image, parts, dropped))]

    def _differs(self, image: str, parts: tuple[str, ...], dropped: int) -> bool:
        """Whether an entry's first folders, which `image` lacks, show that it means another file.

        They may be another machine's. But `b/7` is not `a/7` if there is a `b` beside `a`, or if
        the lists have `a/7` too.
        """
        above = _parts(image)[: dropped - len(parts)]
        in_sibling = (*above[:-1], parts[dropped - 1]) in self.folders
        return bool(above) and (in_sibling or (above[-1], *parts[dropped:]) in self.written)


def _readings(line: str) -> Iterator[str]:
    """What a line may name, longest first: a space may be part of a name or start a column."""
    line = line.replace('\\', '/')
    if line[0] in '"\'':
        yield line[1:].partition(line[0])[0]
    columns = [line[: separator.start()] for separator in _SEPARATOR.finditer(line)]
    # A later column may be the mask's path, whose ending would pass for the image's.
    yield from with_suffix(columns)[:1]
    yield from (line, *reversed(columns))


def _parts(path: str) -> tuple[str, ...]:
    """A path's folders and its name without an image suffix, in lower case."""
    path = text_key(path).lower()
    stem = path.rpartition('.')[0] if path.endswith(IMAGE_SUFFIXES) else path
    return tuple(part for part in stem.split('/') if part not in ('', '.', '..'))


def _depth(folder: str) -> int:
    return len(Path(folder).parts)
