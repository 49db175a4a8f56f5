"""Classification data: a folder for each class, with or without split folders above them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from rdnet_mm.data.files import LeftOut, leave_out, text_key
from rdnet_mm.data.formats.labelled import UNLABELLED_TEST
from rdnet_mm.data.splits import split_in
from rdnet_mm.errors import UserError, some


def read_class_folders(
    root: Path, images: Sequence[str]
) -> tuple[dict[str, str], dict[str, str | None], list[LeftOut]]:
    """Each image's class, each one's split if there are split folders, and the images left out."""
    paths = _meaningful_parts([image for image in images if '/' in image])
    loose = [image for image in images if '/' not in image]
    if len({split_in(parts[0]) for parts in paths.values() if _in_split_folder(parts)}) > 1:
        loose += [path for path, parts in paths.items() if not split_in(parts[0])]
        paths = _meaningful_parts([path for path, parts in paths.items() if split_in(parts[0])])
    named = {split_in(parts[0]) for parts in paths.values()}
    stray = [path for path, parts in paths.items() if not _in_split_folder(parts)]
    if stray and len(named - {None}) > 1 and (len(stray) < len(paths) or None not in named):
        raise UserError(f'In {root}, these are not in a SPLIT/CLASS/ folder: {some(stray)}.')
    classes = {path: text_key(parts[0 if stray else 1]) for path, parts in paths.items()}
    splits = {path: None if stray else split_in(parts[0]) for path, parts in paths.items()}

    def classes_of(split: str) -> set[str]:
        return {name for path, name in classes.items() if splits[path] == split}

    if {'train', 'val'} <= named and classes_of('test').isdisjoint(classes_of('train')):
        classes = {path: name for path, name in classes.items() if splits[path] != 'test'}
    tests = sorted(set(images).difference(classes, loose))
    left_out = leave_out(loose, 'it is in no class folder') + leave_out(tests, UNLABELLED_TEST)
    return classes, splits, left_out


def _in_split_folder(parts: list[str]) -> bool:
    """A class may be called `train` too, but then it holds images, not folders."""
    return split_in(parts[0]) is not None and len(parts) > 2


def _meaningful_parts(files: list[str]) -> dict[str, list[str]]:
    """Split each path, dropping wrapper folders left by unzipping and an unlabelled `test/`."""
    paths = {file: file.split('/') for file in files}
    while len({parts[0] for parts in paths.values()}) == 1 and min(map(len, paths.values())) > 2:
        paths = {file: parts[1:] for file, parts in paths.items()}
    for parts in paths.values():
        if len(parts) > 3 and parts[0] == parts[1]:  # such as train/train/cat/1.jpg
            del parts[0]
    tests = {file for file, parts in paths.items() if split_in(parts[0]) == 'test'}
    rest = {file: parts for file, parts in paths.items() if file not in tests}
    is_flat = all(len(paths[file]) == 2 for file in tests)
    return rest if is_flat and all(map(_in_split_folder, rest.values())) else paths


def shared_subfolders(classes: Mapping[str, str]) -> list[str]:
    """Folders that every class has, if several: a sign that the classes are one level down."""
    inner = defaultdict(set)
    for image, name in classes.items():
        inner[name].add(image.split('/')[-2])
    shared = set.intersection(*inner.values())
    return sorted(shared) if len(shared) > 1 else []
