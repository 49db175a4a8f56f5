"""Classification data: a folder for each class, with or without split folders above them."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from rdnet_mm.data.files import held_out, list_files, split_in, text_key, val_split
from rdnet_mm.errors import UserError, some

#: The files of each class, relative to the data set's root.
ByClass = dict[str, list[str]]


def find_class_folders(root: Path, seed: int = 0) -> tuple[dict[str, ByClass], str | None]:
    """The 'train' and 'val' files, and the split that 'val' came from (None if it was drawn)."""
    files = [file.split('/') for file in list_files(root) if '/' in file]
    tops = {parts[0] for parts in files}
    # A class may be called `train` too, but then it holds images, not folders.
    has_splits = all(split_in(parts[0]) and len(parts) > 2 for parts in files)
    if not has_splits and len({split_in(top) for top in tops} - {None}) > 1:
        stray = ['/'.join(parts) for parts in files if not (split_in(parts[0]) and len(parts) > 2)]
        if len(stray) < len(files) or all(map(split_in, tops)):
            raise UserError(f'In {root}, these are not in a SPLIT/CLASS/ folder: {some(stray)}.')
    splits: dict[str | None, ByClass] = defaultdict(lambda: defaultdict(list))
    for parts in files:
        split = split_in(parts[0]) if has_splits else None
        splits[split][text_key(parts[has_splits])].append('/'.join(parts))

    source = val_split(splits)
    train = splits.get('train') or next(iter(splits.values()), {})
    if source:
        return {'train': train, 'val': splits[source]}, source
    val = {name: sorted(held_out(paths, seed), key=text_key) for name, paths in train.items()}
    rest = {name: sorted({*paths} - {*val[name]}, key=text_key) for name, paths in train.items()}
    return {'train': rest, 'val': val}, None


def labelled(files: ByClass, classes: Sequence[str], root: Path) -> list[tuple[str, int]]:
    """Each file with its label, which follows from its folder's name and never its position."""
    labels = {text_key(name): label for label, name in enumerate(classes)}
    if unknown := [paths[0] for name, paths in files.items() if paths and name not in labels]:
        raise UserError(
            f'In {root}, the folder of {some(unknown)} is not one of the classes '
            f'({some(classes, 8)}). Rename or move it, or list it in `--classes`.'
        )
    return [(path, labels[name]) for name, paths in files.items() for path in paths]
