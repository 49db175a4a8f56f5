"""The class names and splits of a YOLO data set: `data.yaml`, `classes.txt`, `obj.names`."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from math import prod
from pathlib import Path
from posixpath import normpath
from typing import Any

import yaml

from rdnet_mm.data.files import (
    base_name,
    called,
    folder_of,
    leave_out,
    read_head,
    read_lines,
    read_text,
    text_key,
    with_suffix,
)
from rdnet_mm.data.formats.class_names import PLAIN_LISTS
from rdnet_mm.data.formats.coco import read_json
from rdnet_mm.data.objects import class_name
from rdnet_mm.data.split_lists import UNLISTED, ListedSplits, read_lists
from rdnet_mm.data.splits import split_in, without_split_words
from rdnet_mm.errors import UserError, some

_NULLS = 'null', 'None', '~'


class YoloSettings:
    def __init__(self, root: Path, files: Sequence[str]) -> None:
        self.root, self.files = root, files
        found = [
            file
            for file in with_suffix(files, ('.yaml', '.yml'))
            if re.search(rb'(?m)^\W*(names|train)\W?\s*:', read_head(root / file))
        ]
        found = [file for file in found if file.count('/') == min(f.count('/') for f in found)]
        found = called(found, 'data.yaml') or found
        if len(found) > 1:
            raise UserError(f'{root} holds {some(found)}. Keep one, or call it data.yaml.')
        self.file = found[0] if found else ''
        self.yaml = _read_yaml(root / self.file) if found else {}

    def class_names(self) -> list[str] | None:
        names = self.yaml.get('names')
        if isinstance(names, dict):
            return _by_number(names, self.root / self.file)
        if isinstance(names, list):
            return list(map(class_name, names))
        if names and names not in _NULLS and not called(self.files, base_name(names).lower()):
            raise UserError(
                f'In {self.root / self.file}, `names` is {names[:40]!r}. Write it as a list, such '
                'as `names: [cat, dog]`.'
            )
        # The LabelImg tool writes a copy into each folder of labels.
        files = called(self.files, *PLAIN_LISTS, '_darknet.labels')
        files += with_suffix(self.files, ('.names',))
        lists = {file: list(map(class_name, read_lines(self.root / file))) for file in files}
        longest = max(lists.values(), key=len, default=[])
        if any(names != longest[: len(names)] for names in lists.values()):
            raise UserError(
                f'In {self.root}, {some(lists)} number the classes differently. If the labels all '
                'follow one of them, remove the others.'
            )
        for file in called(self.files, 'notes.json') if not longest else ():
            with suppress(KeyError, TypeError):  # it is not Label Studio's
                categories = read_json(self.root / file)['categories']
                return _by_number({c['id']: c['name'] for c in categories}, self.root / file)
        return longest or None

    def keypoint_columns(self) -> int:
        shape = self.yaml.get('kpt_shape')
        if shape and not (isinstance(shape, list) and all(str(n).isdecimal() for n in shape)):
            raise UserError(f'In {self.root / self.file}, write `kpt_shape` as in [17, 3].')
        return prod(map(int, shape)) if shape else 0

    def splits(self, images: Sequence[str], labelled: Sequence[str]) -> ListedSplits | None:
        """The splits that the YAML file gives as folders, or as files that list images."""
        if not self._entries('train'):
            return None
        folders = {text_key(folder) for folder in set(map(folder_of, images))}
        places = {place for folder in folders for place in _upwards(folder)}
        places.update(with_suffix(self.files, ('.txt',)))
        found: dict[str, list[str]] = {'train': [], 'val': [], 'test': []}
        missing = []
        for split, own in found.items():
            for entry in self._entries(split):
                if place := self._locate(entry, places):
                    own.append(place)
                else:
                    missing.append((split, entry))
        for split in 'val', 'test':  # a data set with no splits gives one folder for all of them
            found[split] = [place for place in found[split] if place not in found['train']]

        lists = {split: with_suffix(own, ('.txt',)) for split, own in found.items()}
        splits, left_out = ListedSplits({}, [])
        if any(lists.values()):
            splits, left_out = read_lists(self.root, {s: f for s, f in lists.items() if f}, images)
        # The deepest folder that holds an image decides, since `val` may be inside `train`.
        owners = {place: split for split in ('test', 'val', 'train') for place in found[split]}
        by_folder = {
            folder: next((owners[p] for p in _upwards(folder) if p in owners), None)
            for folder in folders
        }
        for image in images:
            if owner := by_folder[text_key(folder_of(image))]:
                splits.setdefault(image, owner)
        # Roboflow writes all three entries, even for the splits that it did not export.
        for split, entry in missing:
            if split == 'train' or any(image not in splits for image in labelled):
                raise UserError(
                    f'{self.root / self.file} gives {entry!r} for `{split}`, but {self.root} has '
                    'no images there. Correct the entry, or remove it.'
                )
        left_out = [item for item in left_out if item.reason != UNLISTED]
        left_out += leave_out((image for image in images if image not in splits), UNLISTED)
        return ListedSplits(splits, left_out)

    def _entries(self, split: str) -> list[str]:
        keys = [key for key in self.yaml if split_in(key) == split and not without_split_words(key)]
        given: Any = next(filter(None, map(self.yaml.get, keys)), [])
        entries = given if isinstance(given, list) else [given]
        return [str(entry) for entry in entries if entry not in _NULLS]

    def _locate(self, entry: str, places: set[str]) -> str | None:
        """Where an entry is in `root`. Its first folders may be those of another machine."""
        base = self.yaml.get('path') or '.'
        entry, base = (text_key(str(path)).replace('\\', '/') for path in (entry, base))
        is_absolute = re.match('/|[A-Za-z]:', entry)
        parts = normpath(entry if is_absolute else f'{base}/{entry}').split('/')
        tails = ['/'.join(parts[i:]) for i in range(len(parts))] + ['.'] * (normpath(entry) == '.')
        # `test/images` is not `images`.
        own = split_in('/'.join(normpath(entry).split('/')[-2:]))
        tried = (
            normpath(f'{start or "."}/{tail}')
            for tail in tails
            if own is None or split_in(tail) == own
            for start in (folder_of(self.file), '')
        )
        return next((place for place in tried if place in places), None)


def _upwards(folder: str) -> list[str]:
    return [path.as_posix() for path in (Path(folder), *Path(folder).parents)]


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        # `BaseLoader` builds only text, lists and dicts, so classes may be called `no` or `007`.
        settings = yaml.load(read_text(path).expandtabs(2), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise UserError(f'Cannot read {path}: {error}') from error
    return settings if isinstance(settings, dict) else {}


def _by_number(names: Mapping[Any, Any], path: Path) -> list[str]:
    """Names in the order of their numbers. A number that is skipped stands for itself."""
    if wrong := [key for key in names if not re.fullmatch(r'\d{1,5}', str(key))]:
        raise UserError(f'In {path}, classes must be numbered from 0, not {some(wrong)}.')
    numbered = {int(key): class_name(name) for key, name in names.items()}
    return [numbered.get(number, str(number)) for number in range(max(numbered, default=-1) + 1)]
