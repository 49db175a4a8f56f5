"""Survey a folder of classification data."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from rdnet_mm.data.files import base_name, folder_of, text_key, with_suffix
from rdnet_mm.data.formats.class_folders import shared_subfolders
from rdnet_mm.data.formats.class_names import plain_names, refuse_alike
from rdnet_mm.data.formats.class_tables import TABLE_SUFFIXES, class_tables
from rdnet_mm.data.formats.classified import labelled, skip_classes, split_classified
from rdnet_mm.data.formats.labelled import refuse_many_left_out
from rdnet_mm.data.survey.summary import Hints, Survey, for_each, read_sizes
from rdnet_mm.errors import UserError, some

_TABLE_FORM = 'needs a column of image files and one column of classes, called `label` or `class`'


def survey_classes(root: Path, hints: Hints, files: Sequence[str]) -> Survey:
    tables = class_tables(root, files, hints.classes)
    unread = [file for file in with_suffix(files, TABLE_SUFFIXES) if file not in tables]
    unread_note = f'No classes are read from {some(unread)}. To give any, a CSV file {_TABLE_FORM}.'
    notes = [unread_note] if unread and not tables else []
    try:
        found = split_classified(root, files, tables, hints.seed, hints.drawn)
        if len(present := set(found.splits['train'].values())) < 2:
            raise _too_few_classes(root, tables, present)
    except UserError as error:
        raise UserError(' '.join([str(error), *notes])) from error
    if not (tables or hints.classes) and (inner := shared_subfolders(found.splits['train'])):
        raise UserError(
            f'In {root}, each of {some(sorted(present))} holds the folders {some(inner)}. If those '
            'are the classes, give one of the outer folders, or call them `train` and `val`. If '
            'the outer ones are, list them in `--classes`.'
        )
    if not hints.skip_unlabelled:
        refuse_many_left_out(root, found)

    classes, values = _choose_classes(root, files, found.splits['train'], hints.classes, tables)
    skipped = sorted(present - set(map(text_key, values)))
    skip_classes(found, skipped)
    found.splits.pop('unused', None)
    labels = {split: labelled(images, values, root) for split, images in found.splits.items()}
    counts = Counter(labels['train'].values())
    options: dict[str, Any] = {
        'label_files': tables,
        'label_values': values if values != classes else None,
        'skipped_classes': skipped,
    }
    options = {name: value for name, value in options.items() if value}
    return Survey(
        'cls',
        classes,
        [f'{counts[label]:,} images' for label in range(len(classes))],
        {split: len(images) for split, images in labels.items()},
        found.source,
        read_sizes(root, list(labels['train']), hints),
        for_each(labels, **options, seed=hints.seed, drawn=found.drawn),
        notes=notes,
        layout=f'classes from {some(tables)}' if tables else 'class folders',
        files={split: list(images) for split, images in labels.items()},
        file_classes={file: classes[i] for own in labels.values() for file, i in own.items()},
        left_out=found.left_out,
        counts=[counts[label] for label in range(len(classes))],
    )


def _too_few_classes(root: Path, tables: list[str], present: Collection[str]) -> UserError:
    if tables:
        return UserError(
            f'In {root}, {some(tables)} gives the training images {len(present)} class(es). '
            'A classifier needs two or more.'
        )
    return UserError(
        f'{root} is not laid out as any data set that `new` knows: images with masks, with '
        'COCO, YOLO, Pascal VOC or LabelMe files, with a CSV file of classes, or in a folder for '
        'each of two or more classes.'
    )


def _choose_classes(
    root: Path,
    files: Sequence[str],
    training: Mapping[str, str],
    asked: Sequence[str] | None,
    tables: Sequence[str],
) -> tuple[list[str], list[str]]:
    """The classes' names, and what the data calls each. A table may number its classes."""
    present = set(training.values())
    is_numbered = bool(tables) and all(value.removeprefix('-').isdecimal() for value in present)
    values = sorted(present, key=int if is_numbered else str)
    if tables and not asked:
        refuse_alike(values, root / tables[0])
    if is_numbered and not asked:
        asked = plain_names(root, files) or _folder_names(training, values)
    names = list(asked or values)
    absent = [name for name in names if text_key(name) not in present]
    if not absent:
        return names, names
    if not is_numbered or len(absent) < len(names):
        raise UserError(f'{root} has no training image of {some(absent)} in `--classes`.')
    if len(names) != len(values):
        raise UserError(
            f'The training images in {root} have {len(values)} numbered classes ({some(values, 8)})'
            f', but there are {len(names)} names ({some(names, 8)}). Give `--classes` a name for '
            'each number, in order.'
        )
    return names, values


def _folder_names(images: Mapping[str, str], values: Sequence[str]) -> list[str] | None:
    """The name of the folder that each numbered class fills, if each has one of its own."""
    pairs = {(value, base_name(folder_of(image))) for image, value in images.items()}
    names = list(map(dict(pairs).__getitem__, values))
    are_words = all(name and not name.isdecimal() for name in names)
    return names if are_words and len(pairs) == len(set(names)) else None
