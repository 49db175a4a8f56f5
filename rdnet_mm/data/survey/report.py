"""Tell the user what a data set holds, what was left out, and where its splits overlap."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from rdnet_mm.data.files import LeftOut, printable
from rdnet_mm.data.overlaps import find_overlaps
from rdnet_mm.data.survey.summary import Survey
from rdnet_mm.errors import some

_MOST_CLASSES = 40


def describe(found: Survey, root: Path, title: str) -> Iterator[str]:
    """The lines that `new` prints about a surveyed folder."""
    title = 'Instance segmentation' if found.has_masks else title
    source = f'its {found.val_source} split' if found.val_source else 'a seeded split'
    yield f'{title} ({found.layout}): {found.images["train"]:,} training images'
    yield f'Validation: {found.images["val"]:,} images, from {source}'
    if 'test' in found.images:
        yield f'Test: {found.images["test"]:,} images, from its test split'
    else:
        yield 'Test: the validation images, since there is no other labelled split'
    yield f'{len(found.classes)} classes:'
    for label, name in enumerate(found.classes[:_MOST_CLASSES]):
        yield printable(f'  {label:3}  {name}  ({found.amounts[label]})')
    if len(found.classes) > _MOST_CLASSES:
        yield f'  and {len(found.classes) - _MOST_CLASSES} more'
    yield from map(printable, found.notes)
    yield from describe_folders(found.files, root)
    yield from describe_left_out(found.left_out, 3)
    yield from map(str, find_overlaps(found.files, root, found.file_classes))


def describe_folders(files: Mapping[str, Sequence[str]], root: Path = Path()) -> Iterator[str]:
    """A line for each split, with the number of its images and the folders that they are in."""
    for split, paths in files.items():
        folders = sorted({os.path.dirname(path) for path in paths})  # noqa: PTH120
        if len(folders) > 3:  # as with a folder for each class
            where = f'{len(folders):,} folders under {root / os.path.commonpath(folders)}'
        else:
            where = ', '.join(str(root / folder) for folder in folders)
        if paths:
            yield printable(f'Folders of {split}: {where} ({len(paths):,} images)')


def describe_left_out(left_out: Sequence[LeftOut], most: int | None = None) -> Iterator[str]:
    """A count for each reason, with up to `most` names, or else with every name on its own line."""
    names = defaultdict(list)
    for unit, name, reason in left_out:
        names[unit, reason].append(name)
    for (unit, reason), own in names.items():
        listed = f' {some(own, most)}' if most else ''.join(f'\n  {name}' for name in own)
        yield printable(f'Left out {len(own):,} {unit}{"s" * (len(own) > 1)} ({reason}):{listed}')
