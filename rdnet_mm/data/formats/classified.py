"""Classification data in any layout: each image with its class, by split."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from rdnet_mm.data.files import leave_out, text_key
from rdnet_mm.data.formats.class_folders import read_class_folders
from rdnet_mm.data.formats.class_tables import read_class_tables
from rdnet_mm.data.formats.labelled import (
    UNSELECTED,
    LabelledImages,
    split_images,
    usable_images,
)
from rdnet_mm.data.split_lists import find_lists, read_lists
from rdnet_mm.data.splits import val_split
from rdnet_mm.errors import UserError, some


def split_classified(
    root: Path, files: Sequence[str], tables: Sequence[str], seed: int, drawn: str | None
) -> LabelledImages:
    """Take the classes from the CSV files `tables`, or from the folders if there are none."""
    images, left_out = usable_images(files, drawn)
    classes, given, unlabelled = (
        read_class_tables(root, tables, images) if tables else read_class_folders(root, images)
    )
    left_out += unlabelled
    named = {given[image] for image in classes}
    unused = {}
    if named == {'val', 'test'} and not tables:
        first = given[next(iter(classes))]
        unused = {image: name for image, name in classes.items() if given[image] != first}
        classes = {image: name for image, name in classes.items() if image not in unused}
        left_out += leave_out(list(unused), f'there is no training split, so only {first} is used')
    elif drawn is not None and not val_split(named) and (lists := find_lists(root, files)):
        listed = read_lists(root, lists, images)
        left_out += [entry for entry in listed.left_out if entry.name in classes]
        classes = {image: name for image, name in classes.items() if image in listed.splits}
        given = {**listed.splits}
    found = split_images(root, classes, given, left_out, seed, drawn, by_class=True)
    if unused:
        found.splits['unused'] = unused  # `--split all` scores these too
    return found


def skip_classes(found: LabelledImages, skipped: Collection[str]) -> None:
    """Leave out the images of the classes in `skipped`."""
    for classes in found.splits.values():
        images = [image for image, name in classes.items() if name in skipped]
        found.left_out += leave_out(images, UNSELECTED)
        for image in images:
            del classes[image]


def labelled(images: Mapping[str, str], classes: Sequence[str], root: Path) -> dict[str, int]:
    """Each image's label, which follows from its class's name and never its position."""
    labels = {text_key(name): label for label, name in enumerate(classes)}
    if unknown := {name: image for image, name in images.items() if name not in labels}:
        name, image = next(iter(unknown.items()))
        raise UserError(
            f'In {root}, {image} is labelled {name!r}, which is not one of the classes '
            f'({some(classes, 8)}). Correct its label, or add training images of that class and '
            'write the config again.'
        )
    return {image: labels[name] for image, name in images.items()}
