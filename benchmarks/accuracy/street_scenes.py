"""CamVid at a smaller size, and the one scorer of every model that is trained on it."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = [
    'sky',
    'building',
    'pole',
    'road',
    'pavement',
    'tree',
    'sign',
    'fence',
    'car',
    'pedestrian',
    'bicyclist',
]
VOID = len(CLASSES)


def shrink(camvid: Path, out: Path, factor: float) -> Path:
    """Copy CamVid's four folders to `out`, with each side multiplied by `factor`."""
    for folder in 'train', 'trainannot', 'val', 'valannot':
        (out / folder).mkdir(parents=True, exist_ok=True)
        method = Image.Resampling.NEAREST if 'annot' in folder else Image.Resampling.BICUBIC
        for path in sorted((camvid / folder).glob('*.png')):
            image = Image.open(path)
            size = round(image.width * factor), round(image.height * factor)
            image.resize(size, method).save(out / folder / path.name)
    return out


def read_pair(image: Path) -> tuple[np.ndarray, np.ndarray]:
    """An (H, W, 3) RGB image and its (H, W) mask."""
    mask = image.parent.with_name(f'{image.parent.name}annot') / image.name
    return np.array(Image.open(image)), np.array(Image.open(mask))


def mean_iou(root: Path, predict: Callable[[np.ndarray], np.ndarray]) -> float:
    """The validation mIoU, in percent, of a function from an RGB image to its labels."""
    confusion = np.zeros((VOID, VOID))
    for image, truth in map(read_pair, sorted((root / 'val').glob('*.png'))):
        labelled = truth != VOID
        np.add.at(confusion, (truth[labelled], predict(image)[labelled]), 1)
    hits = confusion.diagonal()
    return 100 * float(np.mean(hits / (confusion.sum(0) + confusion.sum(1) - hits)))
