"""Classification data: a folder for each class, with or without split folders above them."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from rdnet_mm.data.files import list_files, text_key
from rdnet_mm.data.splits import held_out, split_in, val_split
from rdnet_mm.errors import UserError, some

#: The files of each class, relative to the data set's root.
ByClass = dict[str, list[str]]


def find_class_folders(root: Path, seed: int = 0) -> tuple[dict[str, ByClass], str | None]:
    """The files by split, and the split that 'val' came from (None if it was held out).

    The result always has 'train' and 'val'. It has 'test' if that is not used for validation.
    """
    paths = _meaningful_parts([file for file in list_files(root) if '/' in file])
    named = {split_in(parts[0]) for parts in paths.values()}
    stray = [path for path, parts in paths.items() if not _in_split_folder(parts)]
    has_splits = not stray
    if stray and len(named - {None}) > 1 and (len(stray) < len(paths) or None not in named):
        raise UserError(f'In {root}, these are not in a SPLIT/CLASS/ folder: {some(stray)}.')
    splits: dict[str | None, ByClass] = defaultdict(lambda: defaultdict(list))
    for path, parts in paths.items():
        split, name = (split_in(parts[0]), parts[1]) if has_splits else (None, parts[0])
        splits[split][text_key(name)].append(path)

    source = val_split(splits)
    train = splits.get('train') or next(iter(splits.values()), {})
    left = [files for split, files in splits.items() if files is not train and split != source]
    others = {'test' if source else 'unused': left[0]} if left else {}
    if source:
        return {'train': train, 'val': splits[source], **others}, source
    val = {name: sorted(held_out(own, seed), key=text_key) for name, own in train.items()}
    rest = {name: sorted({*own} - {*val[name]}, key=text_key) for name, own in train.items()}
    return {'train': rest, 'val': val, **others}, None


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


def shared_subfolders(files: ByClass) -> list[str]:
    """Folders that every class has, if several: a sign that the classes are one level down."""
    inner = [{path.split('/')[-2] for path in paths} for paths in files.values()]
    shared = set.intersection(*inner)
    return sorted(shared) if len(shared) > 1 else []


def labelled(files: ByClass, classes: Sequence[str], root: Path) -> list[tuple[str, int]]:
    """Each file with its label, which follows from its folder's name and never its position."""
    labels = {text_key(name): label for label, name in enumerate(classes)}
    if unknown := [paths[0] for name, paths in files.items() if paths and name not in labels]:
        raise UserError(
            f'In {root}, the folder of {some(unknown)} is not one of the classes '
            f'({some(classes, 8)}). Rename or move it, or list it in `--classes`.'
        )
    return [(path, labels[name]) for name, paths in files.items() for path in paths]
