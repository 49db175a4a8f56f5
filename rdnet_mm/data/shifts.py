"""ImageNet's out-of-distribution test sets: their files, their classes and their labels."""

import json
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from rdnet_mm.data.files import list_files
from rdnet_mm.errors import UserError, some


@dataclass
class Shift:
    """A test set whose labels are indices of the 1,000 ImageNet classes.

    Attributes:
        samples: Each image with the classes that count as right.
        classes: The classes that the prediction is restricted to.
        border: Pixels to cut from each side of an image.
    """

    samples: list[tuple[Path, list[int]]]
    classes: list[int]
    border: int = 0


def read_shift(name: str, root: Path) -> Shift:
    """`name` is 'v2', 'a', 'r', 'sketch', 'objectnet', or 'imagenet' for the validation set."""
    if name == 'objectnet':
        by_folder = _objectnet_classes(root / 'mappings')
        samples = _samples(root / 'images', by_folder, others_allowed=True)
        classes = sorted({label for labels in by_folder.values() for label in labels})
        return Shift(samples, classes, border=2)  # each image has a red frame
    labels = {synset: label for label, synset in enumerate(_synsets('imagenet'))}
    # The subset is the published one, even where the folder holds only some of its classes.
    subset = _synsets(f'imagenet_{name}') if name in ('a', 'r') else labels
    by_folder = {synset: [labels[synset]] for synset in subset}
    if name == 'v2':  # its folders are named by the label's number, such as `10`
        by_folder |= {str(label): [label] for label in labels.values()}
    return Shift(_samples(root, by_folder), sorted(labels[synset] for synset in subset))


def _synsets(name: str) -> list[str]:
    return files('timm.data').joinpath('_info').joinpath(f'{name}_synsets.txt').read_text().split()


def _samples(
    root: Path, by_folder: dict[str, list[int]], others_allowed: bool = False
) -> list[tuple[Path, list[int]]]:
    paths = [root / file for file in list_files(root)]
    unknown = sorted({path.parent.name for path in paths} - by_folder.keys())
    if unknown and not others_allowed:
        raise UserError(f'{root} has folders that are not classes of this set: {some(unknown)}.')
    samples = [(p, by_folder[p.parent.name]) for p in paths if p.parent.name in by_folder]
    if not samples:
        raise UserError(f'{root} holds no image in a folder of one of its classes.')
    return samples


def _objectnet_classes(mappings: Path) -> dict[str, list[int]]:
    """The ImageNet classes of each folder that has any: 113 of ObjectNet's 313 do."""
    try:
        objects = json.loads((mappings / 'folder_to_objectnet_label.json').read_bytes())
        matches = json.loads((mappings / 'objectnet_to_imagenet_1k.json').read_bytes())
        lines = json.loads((mappings / 'pytorch_to_imagenet_2012_id.json').read_bytes())
        names = next(mappings.glob('imagenet_to_label_2012_v2*')).read_text('utf-8').splitlines()
    except (OSError, StopIteration) as error:
        raise UserError(
            f"{mappings} lacks one of ObjectNet's four mapping files. {error}"
        ) from error
    labels = {names[line].strip(): int(label) for label, line in lines.items()}
    return {
        folder: [labels[name] for name in matches[thing].split('; ')]
        for folder, thing in objects.items()
        if thing in matches
    }
