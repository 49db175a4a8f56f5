"""The class names and splits of a YOLO data set: `data.yaml`, `classes.txt`, `obj.names`."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from math import prod
from pathlib import Path
from posixpath import normpath
from typing import Any

import yaml

from rdnet_mm.data.files import LeftOut, base_name, read_lines, text_key, with_suffix
from rdnet_mm.data.formats.coco import read_json
from rdnet_mm.data.formats.label_files import folder_of
from rdnet_mm.data.objects import class_name
from rdnet_mm.data.split_lists import ListedSplits, read_lists
from rdnet_mm.data.splits import split_in
from rdnet_mm.errors import UserError, some

NO_SPLIT = 'no split lists it'
_NAME_LISTS = ('classes.txt', 'class_names.txt', 'labels.txt', '_darknet.labels')


class YoloSettings:
    def __init__(self, root: Path, files: Sequence[str]) -> None:
        self.root, self.files = root, files
        found = [
            file
            for file in with_suffix(files, ('.yaml', '.yml'))
            if re.search(rb'(?m)^\W*(names|train)\W?\s*:', (root / file).read_bytes())
        ]
        found = [file for file in found if file.count('/') == min(f.count('/') for f in found)]
        found = [file for file in found if base_name(file) == 'data.yaml'] or found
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
        # The LabelImg tool writes a copy into each folder of labels.
        lists = {
            file: list(map(class_name, read_lines(self.root / file)))
            for file in with_suffix(self.files, ('.names', *_NAME_LISTS))
            if file.endswith('.names') or base_name(file) in _NAME_LISTS
        }
        longest = max(lists.values(), key=len, default=[])
        if any(names != longest[: len(names)] for names in lists.values()):
            raise UserError(
                f'In {self.root}, {some(lists)} number the classes differently. If the labels all '
                'follow one of them, remove the others.'
            )
        for file in with_suffix(self.files, ('notes.json',)) if not longest else ():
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
        left_out = [item for item in left_out if item.reason != NO_SPLIT]
        left_out += [LeftOut('file', image, NO_SPLIT) for image in images if image not in splits]
        return ListedSplits(splits, left_out)

    def _entries(self, split: str) -> list[str]:
        given = self.yaml.get(split) or (self.yaml.get('valid') if split == 'val' else None) or []
        entries = given if isinstance(given, list) else [given]
        return [str(entry) for entry in entries if entry not in ('null', 'None', '~')]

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
        settings = yaml.load(path.read_text('utf-8-sig').expandtabs(2), yaml.BaseLoader)
    except (UnicodeDecodeError, yaml.YAMLError) as error:
        raise UserError(f'Cannot read {path}: {error}') from error
    return settings if isinstance(settings, dict) else {}


def _by_number(names: Mapping[Any, Any], path: Path) -> list[str]:
    """Names in the order of their numbers. A number that is skipped stands for itself."""
    if wrong := [key for key in names if not re.fullmatch(r'\d{1,5}', str(key))]:
        raise UserError(f'In {path}, classes must be numbered from 0, not {some(wrong)}.')
    numbered = {int(key): class_name(name) for key, name in names.items()}
    return [numbered.get(number, str(number)) for number in range(max(numbered, default=-1) + 1)]
