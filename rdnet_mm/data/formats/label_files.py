"""What the detection formats with a label file for each image share, and how the two pair up."""

import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from rdnet_mm.data.files import (
    IMAGE_SUFFIXES,
    LeftOut,
    base_name,
    folder_of,
    read_head,
    stem_of,
    text_key,
    with_suffix,
)
from rdnet_mm.data.split_lists import ListedSplits
from rdnet_mm.data.splits import split_in
from rdnet_mm.errors import UserError, some

#: (height, width)
Size = tuple[int, int]
#: The words that say what a folder holds, and so differ between an image's path and its label's.
_ROLE = re.compile(r'(?<![a-z])((jpeg|png)?image|img|label|annotation|ann|xml|json|txt)s?(?![a-z])')


class Shape(NamedTuple):
    """One labelled object, in pixels. It needs a box, an outline or a fault."""

    name: str
    #: Where it is in its file, such as 'line 3'.
    place: str
    #: (left, top, width, height)
    bbox: Sequence[float] | None = None
    #: COCO's polygons or run lengths.
    segmentation: Any = None
    #: It is neither trained on nor counted as missed.
    iscrowd: bool = False
    #: Why it cannot be used.
    fault: str | None = None


class LabelFile(NamedTuple):
    shapes: list[Shape]
    #: The image's size and name as the file states them, if it does.
    size: Size | None = None
    image: str = ''


class LabelFormat(ABC):
    """Reads one format's label files in `root`, given all the `files` there."""

    name: ClassVar[str]
    suffix: ClassVar[str]
    #: Found near the start of a label file.
    signature: ClassVar[re.Pattern[bytes]]
    #: An image with no label file shows no object, where in other formats it is unlabelled.
    omits_empty_files: ClassVar[bool] = False
    #: Labels give boxes as shares of the image's size.
    normalised: ClassVar[bool] = False
    #: Labels give each class by its place in `names`.
    numbers_classes: ClassVar[bool] = False

    def __init__(self, root: Path, files: Sequence[str], names: Sequence[str] | None) -> None:
        """`names` are for a format that numbers its classes, if the folder does not name them."""
        self.root, self.files = root, files
        #: The list of classes, if the format has one.
        self.names: Sequence[str] | None = None

    @abstractmethod
    def read(self, file: str, size: Size) -> LabelFile:
        """Read the label file of an image that has this size."""

    def given_splits(self, images: Sequence[str], labelled: Sequence[str]) -> ListedSplits | None:
        """The splits, if the format has a way of its own to give them."""
        return None

    def inspect(self, labels: Sequence[str]) -> list[str]:
        """Look over the label files as a whole, and return notes for the user."""
        return []

    @classmethod
    def is_label(cls, path: Path) -> bool:
        return bool(cls.signature.search(read_head(path, 2**12)))

    @classmethod
    def is_in(cls, root: Path, files: Sequence[str]) -> bool:
        labels = with_suffix(files, (cls.suffix,))
        if labels and cls.numbers_classes:  # rows of numbers could be any table
            stems = set(map(stem_of, with_suffix(files)))
            labels = [label for label in labels if stem_of(label) in stems]
        return any(cls.is_label(root / label) for label in sample(root, labels))


def sample(root: Path, files: Sequence[str], count: int = 100) -> Iterator[str]:
    """Some of the files that are not empty, from all over the list."""
    step = max(len(files) // count, 1)
    shuffled = (file for start in range(step) for file in files[start::step])
    return islice((file for file in shuffled if read_head(root / file, 8)), 2 * count)


def pair_labels(reader: LabelFormat, images: Sequence[str]) -> tuple[dict[str, str], list[LeftOut]]:
    """The label file of each image that has one, and the label files that have no image.

    A label has its image's name. It lies beside the image, or in a folder whose path differs only
    in words such as `images` and `labels`. Failing that, the folders that are left over pair up.
    The name that is written inside a label counts last, since it goes stale when files are renamed.
    """
    pairs: dict[str, str] = {}
    labels = _pair(reader, images, with_suffix(reader.files, (reader.suffix,)), _place, pairs)
    taken = {folder_of(file) for pair in pairs.items() for file in pair}
    spare = [image for image in images if folder_of(image) not in taken]
    labels = [label for label in labels if reader.is_label(reader.root / label)]
    for place in split_in, lambda folder: None:
        unmatched = [label for label in labels if folder_of(label) not in taken]
        paired = set(unmatched) - set(_pair(reader, spare, unmatched, place, pairs))
        labels = [label for label in labels if label not in paired]
        spare = [image for image in spare if image not in pairs]
    by_name = {(_place(folder_of(i)), base_name(i)): i for i in images if i not in pairs}
    orphans = []
    for label in labels:
        if image := by_name.pop((_place(folder_of(label)), _stated_image(reader, label)), None):
            pairs[image] = label
        else:
            orphans.append(LeftOut('file', label, 'it labels an image that is not there'))
    return pairs, orphans


def _pair(
    reader: LabelFormat,
    images: Sequence[str],
    labels: Sequence[str],
    place: Callable[[str], object],
    pairs: dict[str, str],
) -> list[str]:
    """Add to `pairs` the files that agree in name and `place`, and return the other labels."""
    by_key, unpaired = defaultdict(list), []
    for image in images if labels else ():
        by_key[place(folder_of(image)), stem_of(image)].append(image)
    for label in labels:
        name, where = stem_of(label), place(folder_of(label))
        found = by_key.get((where, name), [])
        if not found and name.endswith(IMAGE_SUFFIXES):  # as in `a.jpg.xml`
            found = by_key.get((where, stem_of(name)), [])
            found = [image for image in found if base_name(image).lower() == name]
        if len(found) > 1:
            found = [image for image in found if folder_of(image) == folder_of(label)] or found
        if len(found) > 1:
            exact = base_name(label).rpartition('.')[0]
            found = [image for image in found if base_name(image).startswith(exact)] or found
        if len(found) > 1:
            stated = _stated_image(reader, label)
            found = [image for image in found if base_name(image) == stated] or found
        if len(found) > 1:
            raise UserError(
                f'{reader.root / label} may label any of {some(found)}. Rename or move the others.'
            )
        if not found:
            unpaired.append(label)
        elif (other := pairs.setdefault(found[0], label)) != label:
            raise UserError(f'{reader.root / found[0]} has both {other} and {label}. Keep one.')
    return unpaired


@lru_cache(maxsize=2**12)
def _place(folder: str) -> tuple[str, ...]:
    parts = _ROLE.sub('', text_key(folder).lower()).split('/')
    return tuple(filter(None, (part.strip('_- ') for part in parts)))


def _stated_image(reader: LabelFormat, label: str) -> str:
    try:
        return base_name(reader.read(label, (1, 1)).image.replace('\\', '/'))
    except UserError:  # it is reported if the label turns out to be used
        return ''
