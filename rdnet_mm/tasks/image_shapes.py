"""The size of a data set's typical image, which says at what scale a model has seen objects."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from rdnet_mm.data.images import image_size
from rdnet_mm.data.tiles import Shape
from rdnet_mm.tasks.dataset_check import QUICK_SAMPLES, leaves, spread


def median_shape(datasets: Iterable[Any]) -> Shape | None:
    """The shape of an image of the median size in built data sets. None if no file is here."""
    shapes: list[Shape] = []
    for leaf in (leaf for dataset in datasets for leaf in leaves(dataset)):
        # A data set may hold arrays, or be a class of the user's own.
        with suppress(AssertionError, AttributeError, KeyError, OSError, TypeError, ValueError):
            infos = map(leaf.get_data_info, spread(len(leaf), QUICK_SAMPLES))
            shapes += [image_size(Path(info['img_path'])) for info in infos]
    shapes.sort(key=lambda shape: shape[0] * shape[1])
    return shapes[len(shapes) // 2] if shapes else None
