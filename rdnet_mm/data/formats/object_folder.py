"""A folder of images that each have a label file, in any of the `FORMATS`."""

from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

from rdnet_mm.data.boxes import complete_shape
from rdnet_mm.data.files import (
    ANY_SUFFIX,
    LeftOut,
    folder_of,
    leave_out,
    list_files,
    stem_of,
    unreadable_images,
    with_suffix,
)
from rdnet_mm.data.formats.label_files import LabelFile, Size, pair_labels
from rdnet_mm.data.formats.labelled import many_left_out
from rdnet_mm.data.formats.labelme import LabelMe
from rdnet_mm.data.formats.voc import Voc
from rdnet_mm.data.formats.yolo import Yolo
from rdnet_mm.data.images import image_size, size_mismatch
from rdnet_mm.data.objects import Objects, Record, class_name
from rdnet_mm.data.parallel import map_with_progress
from rdnet_mm.data.split_lists import ListedSplits, find_lists, read_lists
from rdnet_mm.data.splits import FRESH, Splits, assign_splits, folder_split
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
        self.notes: list[str] = []
        if len(orphans) > len(self.labels) or not self.labels:
            lone = f', such as {orphans[0].name},' if orphans else ''
            self.problems.append(
                f'{root} has {len(self.labels):,} image(s) with {layout} labels, and '
                f'{len(orphans):,} label file(s){lone} with no image. Each image must be a file '
                "of its own, with its label's name. Remove the labels that have none."
            )
        if not self.labels:
            raise UserError(self.problems[0])

    def divide(self, seed: int, drawn: str | None, skip_unlabelled: bool) -> Splits:
        given, unused = self._given_splits()
        self.left_out += unused
        images = []
        for split in 'train', 'val', 'test':
            own = [image for image in self.images if given.get(image) == split]
            images += self._labelled(own, split, skip_unlabelled)
        self.notes += self.reader.inspect([self.labels[i] for i in images if i in self.labels])
        if unused and not skip_unlabelled:
            self._note_many_unused(unused, images)
        # These layouts are newer than the draw that ignores twins, so no config asks for that.
        splits = assign_splits(self.path, images, given, seed, drawn or FRESH)
        self.left_out += splits.left_out
        return splits

    def _note_many_unused(self, unused: Sequence[LeftOut], images: Sequence[str]) -> None:
        """Masks and previews, which are named after their images, and test images do not count."""
        stems = {stem_of(image) for image in images}
        lost = [
            entry
            for entry in unused
            if folder_split(entry.name) != 'test'
            and (entry.name in self.labels or stem_of(entry.name) not in stems)
        ]
        # Half, since VOC 2012's own lists leave out a third of its images.
        if problem := many_left_out(self.path, lost, set(images), share=0.5):
            self.problems.append(problem)

    def _given_splits(self) -> ListedSplits:
        if given := self.reader.given_splits(self.images, list(self.labels)):
            return given
        folders = set(map(folder_of, self.labels))  # any other may hold masks or previews
        images = [image for image in self.images if folder_of(image) in folders]
        others = (image for image in self.images if folder_of(image) not in folders)
        left_out = leave_out(others, 'no image in its folder has a label file')
        if lists := find_lists(self.path, self.reader.files):
            listed = read_lists(self.path, lists, images)
            return ListedSplits(listed.splits, left_out + listed.left_out)

        def split_of(image: str) -> str:
            return folder_split(image) or folder_split(self.labels.get(image, '')) or 'train'

        return ListedSplits({image: split_of(image) for image in images}, left_out)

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
        self.left_out += leave_out(bare, 'it has no label file')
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
