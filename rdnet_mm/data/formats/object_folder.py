"""A folder of images that each have a label file, in any of the `FORMATS`."""

from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

from rdnet_mm.data.boxes import complete_shape
from rdnet_mm.data.files import ANY_SUFFIX, LeftOut, list_files, unreadable_images, with_suffix
from rdnet_mm.data.formats.label_files import LabelFile, Size, folder_of, pair_labels
from rdnet_mm.data.formats.labelme import LabelMe
from rdnet_mm.data.formats.voc import Voc
from rdnet_mm.data.formats.yolo import Yolo
from rdnet_mm.data.images import image_size, size_mismatch
from rdnet_mm.data.objects import Objects, Record, class_name
from rdnet_mm.data.parallel import map_with_progress
from rdnet_mm.data.split_lists import ListedSplits, find_lists, read_lists
from rdnet_mm.data.splits import draw_split, split_in, val_split
from rdnet_mm.errors import UserError, some

#: In order of preference, for a folder that holds several.
FORMATS = {reader.name: reader for reader in (LabelMe, Voc, Yolo)}


class ObjectFolder:
    """Pairs the images in `root` with their label files. An image's id is its path in `root`.

    Args:
        layout: A key of `FORMATS`.
        names: The classes by number, for YOLO labels that come with no names.
        crowds_are_objects: Train on and score the objects that are marked difficult.
        files: All that `root` holds, if it has been listed already.

    Attributes:
        left_out: Files only. `part` accounts for the objects.
    """

    def __init__(
        self,
        root: str | Path,
        layout: str,
        names: Sequence[str] | None = None,
        ignore_exif: bool = False,
        crowds_are_objects: bool = False,
        files: Sequence[str] | None = None,
    ) -> None:
        if layout not in FORMATS:
            raise UserError(f'`layout` is one of {some(FORMATS, 9)}, not {layout!r}.')
        self.path, self.ignore_exif = Path(root), ignore_exif
        self.crowds_are_objects = crowds_are_objects
        files = list_files(self.path, ANY_SUFFIX) if files is None else files
        self.reader, self.images = FORMATS[layout](self.path, files, names), with_suffix(files)
        self.labels, orphans = pair_labels(self.reader, self.images)
        self.left_out = orphans + unreadable_images(files)
        self.problems: list[str] = []
        if len(orphans) > len(self.labels) or not self.labels:
            lone = f', such as {orphans[0].name},' if orphans else ''
            self.problems.append(
                f'{root} has {len(self.labels):,} image(s) with {layout} labels, and '
                f'{len(orphans):,} label file(s){lone} with no image. Each image must be a file '
                "of its own, with its label's name. Remove the labels that have none."
            )
        if not self.labels:
            raise UserError(self.problems[0])
        self.notes = self.reader.inspect(list(self.labels.values()))

    def divide(
        self, seed: int, drawn: str | None, skip_unlabelled: bool
    ) -> tuple[dict[str, list[str]], str | None, str | None]:
        """The images of each split, the split that 'val' came from, and the record of a draw."""
        given, left_out = self._given_splits()
        self.left_out += left_out
        splits = {}
        for split in 'train', 'val', 'test':
            images = [image for image in self.images if given.get(image) == split]
            if images := self._labelled(images, split, skip_unlabelled):
                splits[split] = images
        if source := val_split(splits):
            validation = splits.pop(source)
            return {'train': splits['train'], 'val': validation} | splits, source, None
        images = [image for own in splits.values() for image in own]
        val, left_out, record = draw_split(self.path, images, seed, drawn)
        self.left_out += left_out
        others = val | {item.name for item in left_out}
        train = [image for image in images if image not in others]
        return {'train': train, 'val': [image for image in images if image in val]}, None, record

    def _given_splits(self) -> ListedSplits:
        if given := self.reader.given_splits(self.images, list(self.labels)):
            return given
        folders = set(map(folder_of, self.labels))  # any other may hold masks or previews
        images = [image for image in self.images if folder_of(image) in folders]
        self.left_out += [
            LeftOut('file', image, 'no image in its folder has a label file')
            for image in self.images
            if folder_of(image) not in folders
        ]
        if lists := find_lists(self.path, self.reader.files):
            return read_lists(self.path, lists, images)

        def split_of(image: str) -> str:
            label = self.labels.get(image, '')
            return split_in(folder_of(image)) or split_in(folder_of(label)) or 'train'

        return ListedSplits({image: split_of(image) for image in images}, [])

    def _labelled(self, images: list[str], split: str, skip_unlabelled: bool) -> list[str]:
        """The images of a split that can be used. It accounts for those with no label file."""
        bare = [image for image in images if image not in self.labels]
        is_withheld = split == 'test' and len(bare) == len(images)
        if 2 * len(bare) > len(images) and not (skip_unlabelled or is_withheld):
            self.problems.append(
                f'{len(bare):,} of the {len(images):,} {split} images in {self.path} have no label '
                f'file: {some(bare)}. Give `new` `--skip-unlabelled` to leave them out. If they '
                'show no object, give each a label file with none.'
            )
        if bare and self.reader.omits_empty_files and not (skip_unlabelled or is_withheld):
            self.notes.append(
                f'{len(bare):,} {split} image(s) have no label file, and count as background: '
                f'{some(bare)}. `--skip-unlabelled` leaves them out.'
            )
            return images
        self.left_out += [LeftOut('file', image, 'it has no label file') for image in bare]
        return [image for image in images if image in self.labels]

    def part(self, ids: Collection[str]) -> Objects:
        """Read the labels of these images."""
        names, measure = list(ids), partial(image_size, ignore_exif=self.ignore_exif)
        sizes = map_with_progress(measure, [self.path / name for name in names], 'Reading images')
        images, annotations, problems = [], list[Record](), []
        for name, size in zip(names, sizes, strict=True):
            file = self.labels.get(name)
            label = self.reader.read(file, size) if file else LabelFile([])
            image = {'id': name, 'file_name': name, 'height': size[0], 'width': size[1]}
            images.append({**image, 'label_file': file})
            if label.size and not _is_drawn_at(size, label):
                problems.append(size_mismatch(self.path / name, size, str(file), label.size))
            for shape in label.shapes:
                annotation = {k: v for k, v in shape._asdict().items() if v is not None}
                annotation.update(id=len(annotations) + 1, image_id=name)
                annotation['name'] = class_name(shape.name)
                annotation['iscrowd'] = int(shape.iscrowd and not self.crowds_are_objects)
                complete_shape(annotation)
                annotations.append(annotation)

        # A name that only points or lines have is not a class.
        classes = self.reader.names or sorted({a['name'] for a in annotations if 'fault' not in a})
        numbers = {name: number for number, name in enumerate(dict.fromkeys(classes), start=1)}
        for annotation in annotations:
            annotation['category_id'] = numbers.get(annotation.pop('name'))
        categories = [{'id': number, 'name': name} for name, number in numbers.items()]
        found = Objects(self.path, images, categories, [a for a in annotations if a['category_id']])
        found.lists_classes, found.normalised = bool(self.reader.names), self.reader.normalised
        found.problems += problems
        for annotation in annotations:
            if not annotation['category_id']:
                image = {'label_file': self.labels[annotation['image_id']]}
                found.leave_out(annotation, image, annotation['fault'])
        return found


def _is_drawn_at(size: Size, label: LabelFile) -> bool:
    """Whether the shapes are in the pixels of an image of `size`, whatever size the label states.

    If they fit the image and not the stated size, only that size is wrong.
    """
    if label.size in (None, size) or not label.shapes:
        return True
    boxes = [shape.bbox for shape in label.shapes if shape.bbox]

    def fit(within: Size) -> bool:
        return all(x + w <= within[1] + 1 and y + h <= within[0] + 1 for x, y, w, h in boxes)

    return fit(size) and not fit(label.size or size)
