"""Survey a folder of detection data."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rdnet_mm.data.files import base_name, list_files, text_key
from rdnet_mm.data.formats.coco import CocoFile, most_objects
from rdnet_mm.data.images import size_mismatch
from rdnet_mm.data.splits import held_out, split_in, val_split
from rdnet_mm.data.survey.summary import Hints, Survey, read_sizes
from rdnet_mm.errors import UserError, some

_NOT_INSTANCES = ('captions', 'keypoints', 'panoptic', 'stuff', 'image_info')


def coco_files(root: Path) -> list[str]:
    def is_coco(file: str) -> bool:
        with (root / file).open('rb') as stream:
            head = stream.read(2**16).replace(b'\0', b'')  # so that UTF-16 reads as ASCII
        return any(key in head for key in (b'"images"', b'"annotations"', b'"categories"'))

    files = list_files(root, ('.json',))
    return [f for f in files if not any(word in f for word in _NOT_INSTANCES) and is_coco(f)]


def detection_layout(root: Path) -> str | None:
    """The name of the detection format that `root` holds, or None."""
    return 'COCO' if coco_files(root) else None


def survey_objects(root: Path, hints: Hints) -> Survey:
    by_split: dict[str | None, str] = {}
    for file in coco_files(root):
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

    images = {split: files[name].images for split, name in names.items()}
    if not source:
        drawn = held_out((i['file_name'] for i in train.images), hints.seed)
        for split in 'train', 'val':
            images[split] = [
                i for i in train.images if (i['file_name'] in drawn) == (split == 'val')
            ]
    index = {image['id']: i for i, image in enumerate(images['train'])}
    objects = [a for a in train.annotations if a['image_id'] in index and not a['iscrowd']]
    object_sizes: dict[int, list[tuple[float, float]]] = {i: [] for i in index.values()}
    for a in objects:
        object_sizes[index[a['image_id']]].append((a['bbox'][3], a['bbox'][2]))
    by_id = Counter(a['category_id'] for a in objects)
    counts = [by_id[category['id']] for category in train.categories]
    return Survey(
        'det',
        classes,
        [f'{count:,} instances' for count in counts],
        {split: len(own) for split, own in images.items()},
        source,
        [(image['height'], image['width']) for image in images['train']],
        {
            split: {'ann_file': name, 'data_prefix': {'img': folders[name]}, **options}
            | ({} if source else {'split': split, 'seed': hints.seed})
            for split, name in names.items()
        },
        has_masks,
        notes,
        max(most_objects(coco.annotations) for coco in files.values()),
        layout='COCO',
        files={
            split: [Path(folders[names[split]], i['file_name']).as_posix() for i in own]
            for split, own in images.items()
        },
        object_sizes=object_sizes,
        counts=counts,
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
    sizes = read_sizes(folder, [image['file_name'] for image in coco.images], hints)
    for image, size in zip(coco.images, sizes, strict=True):
        if size != (stated := (image['height'], image['width'])):
            entry = f'its entry in {coco.path}'
            raise UserError(size_mismatch(folder / image['file_name'], size, entry, stated))
