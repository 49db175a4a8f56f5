"""What `new` is told about a folder, and what it finds there."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rdnet_mm.data.files import LeftOut
from rdnet_mm.data.formats.masks import Value
from rdnet_mm.data.images import image_size
from rdnet_mm.data.parallel import map_with_progress
from rdnet_mm.data.splits import FRESH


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
    #: The record of an earlier draw of the split, which the new draw keeps to.
    drawn: str = FRESH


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
        layout: The format's name for the user, such as 'YOLO'.
        files: The images of each split, relative to the folder. `sizes` follows the training ones.
        left_out: The files and objects that no split uses.
        object_sizes: By index into `sizes`, the (height, width) in pixels of an image's objects.
            For masks these are connected regions, and only some images are measured.
        counts: The training pixels, objects or images of each class.
        file_classes: For a classifier, the class of each of `files`.
        most_in_window: Gives the largest number of objects in a window of some (height, width).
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
    layout: str = ''
    files: dict[str, list[str]] = field(default_factory=dict)
    left_out: list[LeftOut] = field(default_factory=list)
    object_sizes: dict[int, list[tuple[float, float]]] = field(default_factory=dict)
    counts: list[int] = field(default_factory=list)
    file_classes: dict[str, str] = field(default_factory=dict)
    most_in_window: Callable[[tuple[int, int]], int] | None = None

    def all_object_sizes(self, factors: Sequence[float] | None = None) -> np.ndarray:
        """(K, 2) heights and widths, once each training image is resized by its own factor."""
        resized = (
            np.reshape(sizes, (-1, 2)) * (1 if factors is None else factors[i])
            for i, sizes in self.object_sizes.items()
        )
        return np.concatenate([np.empty((0, 2)), *resized])


def read_sizes(root: Path, files: Sequence[str], hints: Hints) -> list[tuple[int, int]]:
    read = partial(image_size, ignore_exif=hints.ignore_exif)
    return map_with_progress(read, [root / file for file in files], 'Reading images')


def for_each(splits: Iterable[str], **arguments: Any) -> dict[str, dict[str, Any]]:
    return {split: {'split': split, **arguments} for split in splits}
