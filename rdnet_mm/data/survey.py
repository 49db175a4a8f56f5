"""Recognise the layout of a folder of labelled images, and collect what `new` needs from it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from rdnet_mm.data.files import base_name, list_files, read_lines, text_key
from rdnet_mm.data.formats import mask_classes
from rdnet_mm.data.formats.class_folders import find_class_folders, labelled, shared_subfolders
from rdnet_mm.data.formats.coco import CocoFile, most_objects
from rdnet_mm.data.formats.mask_pairs import pair_masks, split_pairs
from rdnet_mm.data.formats.masks import Value, summarise
from rdnet_mm.data.images import image_size, size_mismatch
from rdnet_mm.data.parallel import map_with_progress
from rdnet_mm.data.splits import held_out, split_in, val_split
from rdnet_mm.errors import UserError, repeats, some

_NAME_FILES = ('class_names.txt', 'classes.txt', 'labels.txt')
_NOT_INSTANCES = ('captions', 'keypoints', 'panoptic', 'stuff', 'image_info')


@dataclass
class Hints:
    """The flags of `new` that settle what the files leave open. None means "not given"."""

    task: str | None = None
    classes: Sequence[str] | None = None
    ignored: Sequence[Value] | None = None
    ignore_exif: bool = False
    skip_unlabelled: bool = False
    seed: int = 0
    crowds: str | None = None


@dataclass
class Survey:
    """A summary of a data folder.

    Attributes:
        amounts: A description of each class's share of the data.
        images: How many in 'train', in 'val', and in 'test' if there is a labelled test split.
        val_source: The split that validation uses, or None if it is held out from training.
        sizes: (height, width) of the training images.
        arguments: The data set's constructor arguments for each split.
        most_objects: The largest number of objects in one image.
    """

    task: str
    classes: list[str]
    amounts: list[str]
    images: dict[str, int]
    val_source: str | None
    sizes: list[tuple[int, int]]
    arguments: dict[str, dict[str, Any]]
    has_masks: bool = False
    notes: list[str] = field(default_factory=list)
    most_objects: int = 0


def survey(root: Path, hints: Hints) -> Survey:
    if not root.is_dir():
        raise UserError(f'{root} is not a folder.')
    task = hints.task or _recognise(root)
    if hints.ignored is not None and task != 'seg':
        raise UserError(f'--ignore-label is for masks, and {root} is read as --task {task}.')
    found = {'seg': _masks, 'det': _coco, 'cls': _folders}[task](root, hints)
    if repeated := repeats(found.classes):
        raise UserError(f'The classes list {some(repeated)} twice.')
    if not all(found.images.values()):
        raise UserError(f'{root} has too few labelled images to both train and validate.')
    return found


def _recognise(root: Path) -> str:
    pairs, unlabelled, orphans = pair_masks(root)
    # Class folders may be called `mask` and `person`, but their files are JPEGs or do not pair up.
    lossless = [pair for pair in pairs if not pair.mask.lower().endswith(('.jpg', '.jpeg'))]
    masks, coco = len(lossless) * 4 > len(unlabelled), _coco_files(root)
    if masks and coco:
        raise UserError(f'{root} holds masks and {coco[0]}. Pass `--task seg` or `--task det`.')
    if masks or coco:
        return 'seg' if masks else 'det'
    if len(pairs) > len(unlabelled):
        raise UserError(
            f'{root}/{pairs[0].mask} looks like a mask, but JPEG blurs labels. Save masks as PNG, '
            'or pass `--task cls` if the folders are classes.'
        )
    lone = next((mask for mask in orphans if mask.lower().endswith('.png')), None)
    if unlabelled and lone and len(summarise([root / lone])[0].entries) <= 64:
        raise UserError(
            f'{root}/{lone} looks like a mask, but no image has its name, and {unlabelled[0]} '
            'has no mask. Give each pair one name, or pass `--task cls` if the folders are classes.'
        )
    return 'cls'


def _read_sizes(root: Path, files: Sequence[str], hints: Hints) -> list[tuple[int, int]]:
    read = partial(image_size, ignore_exif=hints.ignore_exif)
    return map_with_progress(read, [root / file for file in files], 'Reading images')


def _for_each(splits: Iterable[str], **arguments: Any) -> dict[str, dict[str, Any]]:
    return {split: {'split': split, **arguments} for split in splits}


def _folders(root: Path, hints: Hints) -> Survey:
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
        _read_sizes(root, [file for file, _ in files['train']], hints),
        _for_each(splits, seed=hints.seed),
        notes=notes,
    )


def _masks(root: Path, hints: Hints) -> Survey:
    splits, source = split_pairs(root, hints.seed, hints.skip_unlabelled)
    pairs = [pair for split in splits.values() for pair in split]
    paths = [root / pair.mask for pair in pairs]
    masks, sizes = summarise(paths), _read_sizes(root, [p.image for p in pairs], hints)
    for pair, mask, size in zip(pairs, masks, sizes, strict=True):
        if mask.size != size:
            raise UserError(size_mismatch(root / pair.image, size, pair.mask, mask.size))
    found = mask_classes.find_classes(paths, masks, hints.classes or _names(root), hints.ignored)
    total = found.pixels.total()
    arguments: dict[str, Any] = {'mask_values': found.values, 'ignored_values': found.ignored}
    if hints.skip_unlabelled:
        arguments['skip_unlabelled'] = True
    notes = [
        f'Mask value {value} is ignored ({found.pixels[value] / total:.1%} of pixels).'
        for value in found.ignored
    ]
    hint = 'No mask value is ignored. If one means "unlabelled", pass it as `--ignore-label`.'
    return Survey(
        'seg',
        found.names,
        [f'mask value {v}, {found.pixels[v] / total:.1%} of pixels' for v in found.values],
        {split: len(items) for split, items in splits.items()},
        source,
        sizes[: len(splits['train'])],
        _for_each(splits, **arguments, seed=hints.seed),
        notes=notes or [hint],
    )


def _names(root: Path) -> list[str] | None:
    for file in filter(Path.is_file, (root / name for name in _NAME_FILES)):
        return [line for line in read_lines(file) if line != '__ignore__']
    return None


def _coco_files(root: Path) -> list[str]:
    def is_coco(file: str) -> bool:
        with (root / file).open('rb') as stream:
            head = stream.read(2**16).replace(b'\0', b'')  # so that UTF-16 reads as ASCII
        return any(key in head for key in (b'"images"', b'"annotations"', b'"categories"'))

    files = list_files(root, ('.json',))
    return [f for f in files if not any(word in f for word in _NOT_INSTANCES) and is_coco(f)]


def _coco(root: Path, hints: Hints) -> Survey:
    by_split: dict[str | None, str] = {}
    for file in _coco_files(root):
        if (other := by_split.setdefault(split_in(file), file)) != file:
            raise UserError(
                f'{root} holds both {other} and {file}. Keep one COCO file for each split, with '
                '`train` or `val` in its path.'
            )
    if not by_split:
        raise UserError(f'{root} holds no COCO JSON file.')
    source = val_split(by_split)
    train_file = by_split.get('train') or by_split.get(None) or next(iter(by_split.values()))
    names = {'train': train_file, 'val': by_split[source] if source else train_file}
    options = {'crowds_are_objects': True} if hints.crowds == 'objects' else {}
    files = {name: CocoFile(root / name, **options) for name in set(names.values())}
    train = files[train_file]
    notes = []
    if source == 'val' and (test_file := by_split.get('test')):
        if (test := CocoFile(root / test_file, **options)).annotations:
            names['test'], files[test_file] = test_file, test
        else:
            notes.append(f'The test split is left out: {test_file} has no annotations.')

    classes = list(hints.classes or train.class_names())
    if not train.annotations:
        raise UserError(f'{train.path} has no annotations.')
    crowds = sum(annotation['iscrowd'] for annotation in train.annotations)
    if 2 * crowds > len(train.annotations) and not hints.crowds:
        raise UserError(
            f'{crowds:,} of the {len(train.annotations):,} annotations in {train.path} have '
            '`iscrowd`, which training skips. Some tools set it on every painted mask: then pass '
            '`--crowds objects`. If they are crowds, pass `--crowds ignored`.'
        )
    for coco in files.values():
        if not hints.classes and (unknown := [n for n in coco.used_names() if n not in classes]):
            raise UserError(
                f'{coco.path} uses {some([repr(n) for n in unknown])}, which {train.path} lacks. '
                'Correct the spelling, or choose the classes with `--classes`.'
            )
    everywhere = list_files(root)
    folders = {name: _image_folder(root, name, coco, everywhere) for name, coco in files.items()}
    has_masks = 2 * train.maskless <= len(train.annotations)
    notes += [
        f'{coco.maskless} object(s) in {name} have no outline, and count for their boxes only.'
        for name, coco in files.items()
        if has_masks and coco.maskless
    ]
    if crowds:
        notes.append(f'{crowds:,} crowd(s) are not trained on. `--crowds objects` includes them.')
    for name, coco in files.items():
        coco.select(classes, training=coco is train)
        coco.locate(root / folders[name], hints.ignore_exif)
        _check_sizes(root / folders[name], coco, hints)

    drawn = set() if source else held_out((i['file_name'] for i in train.images), hints.seed)
    counts = Counter(a['category_id'] for a in train.annotations if not a['iscrowd'])
    images = {split: len(files[name].images) for split, name in names.items()}
    return Survey(
        'det',
        classes,
        [f'{counts[category["id"]]:,} instances' for category in train.categories],
        images if source else {'train': len(train.images) - len(drawn), 'val': len(drawn)},
        source,
        [(image['height'], image['width']) for image in train.images],
        {
            split: {'ann_file': name, 'data_prefix': {'img': folders[name]}, **options}
            | ({} if source else {'split': split, 'seed': hints.seed})
            for split, name in names.items()
        },
        has_masks,
        notes,
        max(most_objects(coco.annotations) for coco in files.values()),
    )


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
    sizes = _read_sizes(folder, [image['file_name'] for image in coco.images], hints)
    for image, size in zip(coco.images, sizes, strict=True):
        if size != (stated := (image['height'], image['width'])):
            entry = f'its entry in {coco.path}'
            raise UserError(size_mismatch(folder / image['file_name'], size, entry, stated))
