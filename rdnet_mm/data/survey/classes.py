"""Survey a folder of classification data."""

from pathlib import Path

from rdnet_mm.data.files import text_key
from rdnet_mm.data.formats.class_folders import find_class_folders, labelled, shared_subfolders
from rdnet_mm.data.survey.summary import Hints, Survey, for_each, read_sizes
from rdnet_mm.errors import UserError, some


def survey_classes(root: Path, hints: Hints) -> Survey:
    splits, source = find_class_folders(root, hints.seed)
    classes = list(hints.classes or sorted(splits['train']))
    if len(splits['train']) < 2:
        raise UserError(
            f'{root} is not laid out as any data set that `new` knows: images with masks, '
            'a COCO JSON file, or a folder for each of two or more classes.'
        )
    if not hints.classes and (inner := shared_subfolders(splits['train'])):
        raise UserError(
            f'In {root}, each of {some(classes)} holds the folders {some(inner)}. If those are the '
            'classes, give one of the outer folders, or call them `train` and `val`. If the outer '
            'ones are, list them in `--classes`.'
        )
    if absent := [name for name in classes if text_key(name) not in splits['train']]:
        raise UserError(f'{root} has no training folder for {some(absent)} of `--classes`.')
    splits.pop('unused', None)
    notes = []
    if 'test' in splits and splits['test'].keys().isdisjoint(splits['train']):  # as test/unknown/
        notes.append(f'The test split is left out: {some(splits.pop("test"))} is not a class.')
    files = {split: labelled(by_class, classes, root) for split, by_class in splits.items()}
    return Survey(
        'cls',
        classes,
        [f'{len(splits["train"][text_key(name)]):,} images' for name in classes],
        {split: len(items) for split, items in files.items()},
        source,
        read_sizes(root, [file for file, _ in files['train']], hints),
        for_each(splits, seed=hints.seed),
        notes=notes,
        layout='class folders',
        files={split: [file for file, _ in items] for split, items in files.items()},
        counts=[len(splits['train'][text_key(name)]) for name in classes],
    )
