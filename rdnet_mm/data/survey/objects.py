"""Survey a folder of detection data."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from posixpath import join
from typing import Any

from rdnet_mm.data.boxes import most_in_window
from rdnet_mm.data.files import (
    LeftOut,
    base_name,
    leave_out,
    text_key,
    unreadable_images,
    with_suffix,
)
from rdnet_mm.data.formats.class_names import refuse_alike
from rdnet_mm.data.formats.coco import NOT_LISTED, CocoFile, coco_files, most_objects
from rdnet_mm.data.formats.object_folder import FORMATS, ObjectFolder
from rdnet_mm.data.images import size_mismatch
from rdnet_mm.data.objects import Objects, class_name, no_such_class
from rdnet_mm.data.split_lists import find_lists
from rdnet_mm.data.splits import split_in, val_split
from rdnet_mm.data.survey.summary import Hints, Survey, for_each, read_sizes
from rdnet_mm.errors import UserError, some


@dataclass
class _Labels:
    """A folder's splits as they were read, before any class or object is left out.

    Attributes:
        classes: Those to use if the user chose none.
        folders: For each split, the folder that its `file_name`s are relative to.
    """

    parts: dict[str, Objects]
    val_source: str | None
    classes: list[str]
    folders: dict[str, str]
    arguments: dict[str, dict[str, Any]]
    left_out: list[LeftOut]
    notes: list[str]


def detection_layout(root: Path, files: Sequence[str]) -> str | None:
    """The name of the detection format that `root` holds, or None. `files` is all that it holds."""
    return next(_layouts(root, files), None)


def _layouts(root: Path, files: Sequence[str]) -> Iterator[str]:
    if coco_files(root, files):
        yield 'COCO'
    yield from (name for name, reader in FORMATS.items() if reader.is_in(root, files))


def survey_objects(root: Path, hints: Hints, files: Sequence[str]) -> Survey:
    if not (layouts := list(_layouts(root, files))):
        raise UserError(f'{root} holds no labels in any of COCO, {some(FORMATS, 9)}.')
    layout, *others = layouts
    flags = {
        'crowds_are_objects': hints.crowds == 'objects',
        'ignore_exif': hints.ignore_exif,
        'skip_unlabelled': hints.skip_unlabelled,
    }
    if layout == 'COCO':
        labels = _read_coco(root, files, hints)
    else:
        labels = _read_folder(root, files, hints, layout)
    parts, train = labels.parts, labels.parts['train']
    classes = list(hints.classes or labels.classes)
    for split, part in parts.items():
        if not hints.classes and (unknown := [n for n in part.used_names() if n not in classes]):
            raise UserError(
                f'{part.path} uses {some([repr(n) for n in unknown])} in its {split} split, which '
                'training lacks. Correct the spelling, or choose the classes with `--classes`.'
            )
        part.select(classes, training=part is train)
        part.drop_unusable()
    if problems := list(dict.fromkeys(p for part in parts.values() for p in part.problems)):
        raise UserError('\n'.join(problems[:3]))
    if not train.annotations:
        reasons = some(dict.fromkeys(f'{item.name}: {item.reason}' for item in train.left_out))
        raise UserError(f'{train.path} has no annotations to train on. {reasons}'.strip())

    has_masks = 2 * train.maskless <= len(train.annotations)
    notes = labels.notes + _crowd_notes(train, hints, layout)
    notes += [
        f'{part.maskless} {split} object(s) have no outline, and count for their boxes only.'
        for split, part in parts.items()
        if has_masks and part.maskless
    ]
    notes += [f'The folder also holds {other} labels, which are not read.' for other in others]
    objects = [annotation for annotation in train.annotations if not annotation['iscrowd']]
    by_category = Counter(annotation['category_id'] for annotation in objects)
    counts = [by_category[category['id']] for category in train.categories]
    sizes: dict[Any, list[tuple[float, float]]] = {image['id']: [] for image in train.images}
    for annotation in objects:
        sizes[annotation['image_id']].append((annotation['bbox'][3], annotation['bbox'][2]))
    return Survey(
        'det',
        classes,
        [f'{count:,} instances' for count in counts],
        {split: len(part.images) for split, part in parts.items()},
        labels.val_source,
        [(image['height'], image['width']) for image in train.images],
        {
            split: arguments | {flag: True for flag, is_set in flags.items() if is_set}
            for split, arguments in labels.arguments.items()
        },
        has_masks,
        notes,
        max(most_objects(part.annotations) for part in parts.values()),
        layout=layout,
        files={
            split: [join(labels.folders.get(split, ''), i['file_name']) for i in part.images]
            for split, part in parts.items()
        },
        left_out=labels.left_out + [item for part in parts.values() for item in part.left_out],
        object_sizes=dict(enumerate(sizes.values())),
        counts=counts,
        most_in_window=lambda window: most_in_window(_centres(parts.values()), window),
    )


def _centres(parts: Iterable[Objects]) -> Iterator[list[tuple[float, float]]]:
    """The (x, y) of each image's objects."""
    for part in parts:
        by_image = defaultdict(list)
        for annotation in part.annotations:
            if not annotation['iscrowd']:
                left, top, width, height = annotation['bbox']
                by_image[annotation['image_id']].append((left + width / 2, top + height / 2))
        yield from by_image.values()


def _crowd_notes(train: Objects, hints: Hints, layout: str) -> list[str]:
    crowds = sum(annotation['iscrowd'] for annotation in train.annotations)
    mark = '`iscrowd` or `ignore`' if layout == 'COCO' else '`difficult`'
    if 2 * crowds > len(train.annotations) and not hints.crowds:
        raise UserError(
            f'{crowds:,} of the {len(train.annotations):,} annotations in {train.path} have '
            f'{mark}, which training skips. Some tools set it on ordinary objects: then pass '
            '`--crowds objects`. If they should be skipped, pass `--crowds ignored`.'
        )
    note = f'{crowds:,} object(s) with {mark} are not trained on.'
    note += ' `--crowds objects` includes them.' * (hints.crowds != 'objects')
    return [note] if crowds else []


def _read_folder(root: Path, files: Sequence[str], hints: Hints, layout: str) -> _Labels:
    folder = ObjectFolder(root, layout, None, hints.ignore_exif, hints.crowds == 'objects', files)
    arguments: dict[str, Any] = {'type': 'ObjectFolderDataset', 'layout': layout}
    reader, chosen = folder.reader, list(map(class_name, hints.classes or ()))
    if reader.numbers_classes and not reader.names and not all(map(str.isdecimal, chosen)):
        reader.names = arguments['names'] = chosen
    splits, source, record, _ = folder.divide(hints.seed, hints.drawn, hints.skip_unlabelled)
    if folder.problems:
        raise UserError('\n'.join(folder.problems))
    if not source:
        arguments |= {'seed': hints.seed, 'drawn': record}
    parts = {split: folder.part(images) for split, images in splits.items()}
    names = {split: set(part.used_names()) for split, part in parts.items()}
    everywhere = sorted(set[str]().union(*names.values()))
    if not reader.names and (absent := [name for name in chosen if name not in everywhere]):
        raise no_such_class(root, absent, everywhere)
    if not (reader.names or chosen):
        refuse_alike(everywhere, root)
    # A rare class may fall into a drawn validation split alone.
    used = sorted(names['train'] if source else everywhere)
    if all(map(str.isdecimal, used)):
        used.sort(key=int)
    classes = list(dict.fromkeys(reader.names or used))
    return _Labels(
        parts, source, classes, {}, for_each(splits, **arguments), folder.left_out, folder.notes
    )


def _read_coco(root: Path, files: Sequence[str], hints: Hints) -> _Labels:
    found = coco_files(root, files)
    names, source = _coco_splits(root, found)
    cocos = {split: CocoFile(root / n, hints.crowds == 'objects') for split, n in names.items()}
    train, images, notes = cocos['train'], with_suffix(files), []
    if not train.annotations:
        raise UserError(f'{train.path} has no annotations.')
    if 'test' in cocos and not cocos['test'].annotations:
        del cocos['test']
        notes.append(f'The test split is left out: {names["test"]} has no annotations.')
    classes = [] if hints.classes else train.class_names()
    folders, arguments, listed = {}, dict[str, dict[str, Any]](), set[str]()
    for split, coco in cocos.items():
        folder = folders[split] = _image_folder(root, names[split], coco, images)
        coco.locate(root / folder, hints.ignore_exif)
        _check_sizes(root / folder, coco, hints)
        arguments[split] = {'ann_file': names[split], 'data_prefix': {'img': folder}}
        listed.update(text_key(join(folder, image['file_name'])) for image in coco.images)
    left_out = leave_out((i for i in images if text_key(i) not in listed), NOT_LISTED)
    notes += [
        f'{file} is not read, since {names["train"]} gives the training images.'
        for file in found
        if file not in names.values()
    ]

    parts: dict[str, Objects] = dict(cocos)
    if not source:
        lists = dict(find_lists(root, files))
        if source := val_split(lists):
            lists['val'] = lists.pop(source)
        parts, record = train.divide(root / folders['train'], hints.seed, hints.drawn, lists, root)
        parts = {split: part for split, part in parts.items() if part.images or split != 'test'}
        how = {'lists': lists} if lists else {'seed': hints.seed, 'drawn': record}
        arguments = for_each(parts, **arguments['train'], **how)
        folders = dict.fromkeys(parts, folders['train'])
    for part in parts.values() if hints.skip_unlabelled else ():
        part.skip_unlabelled()
    left_out += unreadable_images(files)
    return _Labels(parts, source, classes, folders, arguments, left_out, notes)


def _coco_splits(root: Path, files: Sequence[str]) -> tuple[dict[str, str], str | None]:
    """The COCO file of each split that has its own, and the split that 'val' came from."""
    by_split: dict[str | None, str] = {}
    for file in files:
        if (other := by_split.setdefault(split_in(file), file)) != file:
            raise UserError(
                f'{root} holds both {other} and {file}. Keep one COCO file for each split, with '
                '`train` or `val` in its path.'
            )
    names = {'train': by_split.get('train') or by_split.get(None) or next(iter(by_split.values()))}
    if source := val_split(by_split):
        names['val'] = by_split[source]
    if source == 'val' and 'test' in by_split:
        names['test'] = by_split['test']
    return names, source


def _image_folder(root: Path, name: str, coco: CocoFile, files: Sequence[str]) -> str:
    """The folder that most `file_name`s are relative to, preferably in the JSON's own split."""
    written = {base_name(i['file_name']): text_key(i['file_name']).split('/') for i in coco.images}
    votes: Counter[str] = Counter()
    for file in files:
        if parts := written.get(base_name(file)):
            folder = file.split('/')
            for part in reversed(parts):
                if not folder or text_key(folder[-1]) != part:
                    break
                folder.pop()
            votes['/'.join(folder)] += 1
    if not votes:
        raise UserError(f'None of the images that {coco.path} lists are in {root}.')
    own = split_in(name)
    return max(votes, key=lambda f: (split_in(f) in (own, None), votes[f], split_in(f) == own))


def _check_sizes(folder: Path, coco: CocoFile, hints: Hints) -> None:
    sizes = read_sizes(folder, [image['file_name'] for image in coco.images], hints)
    for image, size in zip(coco.images, sizes, strict=True):
        if size != (stated := (image['height'], image['width'])):
            entry = f'its entry in {coco.path}'
            raise UserError(size_mismatch(folder / image['file_name'], size, entry, stated))
