"""Generated pictures of textured shapes, written as a data set for each task.

A class has its own outline and texture. Colours are random, and do not reveal the class.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

CLASSES = ('disc', 'square', 'triangle')
_CORNERS = (24, 4, 3)


class Shape(NamedTuple):
    label: int
    outline: np.ndarray  # (corners, 2) as x, y
    mask: np.ndarray  # (size, size)


def scene(rng: np.random.Generator, size: int, grid: int) -> tuple[Image.Image, list[Shape]]:
    """A noisy background with a shape in some of its `grid` × `grid` cells."""
    y, x = np.mgrid[:size, :size]
    textures = (y // 2 % 2, x // 2 % 2, (x // 2 + y // 2) % 2)
    blobs = Image.fromarray(rng.integers(40, 216, (3, 3, 3), dtype=np.uint8))
    pixels = np.array(blobs.resize((size, size)), dtype=float)
    cell, shapes = size / grid, []
    for place in rng.permutation(grid * grid)[: rng.integers(grid, grid * grid + 1)]:
        label = int(rng.integers(len(CLASSES)))
        radius = cell * rng.uniform(0.38, 0.5)
        centre = np.array(divmod(place, grid)) * cell + rng.uniform(radius, cell - radius, 2)
        angles = np.linspace(0, 2 * np.pi, _CORNERS[label], endpoint=False) + rng.uniform(0, 7)
        outline = centre + radius * np.stack([np.cos(angles), np.sin(angles)], axis=1)
        canvas = Image.new('1', (size, size))
        ImageDraw.Draw(canvas).polygon((outline - 0.5).round().flatten().tolist(), fill=1)
        mask = np.array(canvas)
        inks = np.stack([rng.uniform(0, 110, 3), rng.uniform(145, 255, 3)])
        pixels[mask] = inks[textures[label][mask]]
        shapes.append(Shape(label, outline, mask))
    pixels += rng.normal(0, 8, pixels.shape)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), shapes


def write_dataset(task: str, root: Path, train: int = 600, val: int = 48) -> None:
    """Write the data of `configs/demo/{task}.py`. The two splits share no image."""
    writer, size, grid = {
        'seg': (_write_masks, 96, 2),
        'det': (_write_coco, 96, 2),
        'cls': (_write_folders, 64, 1),
    }[task]
    for seed, (split, count) in enumerate((('train', train), ('val', val))):
        rng = np.random.default_rng(seed)
        writer(root, split, ((f'{i:04d}.png', *scene(rng, size, grid)) for i in range(count)))


Scenes = Iterator[tuple[str, Image.Image, list[Shape]]]


def _save(image: Image.Image, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def _write_masks(root: Path, split: str, scenes: Scenes) -> None:
    for name, image, shapes in scenes:
        labels = np.max([shape.mask * (shape.label + 1) for shape in shapes], axis=0)
        _save(image, root / 'images' / split / name)
        _save(Image.fromarray(labels.astype(np.uint8)), root / 'masks' / split / name)


def _write_folders(root: Path, split: str, scenes: Scenes) -> None:
    for name, image, (shape,) in scenes:
        _save(image, root / split / CLASSES[shape.label] / name)


def _write_coco(root: Path, split: str, scenes: Scenes) -> None:
    images = []
    annotations: list[dict[str, Any]] = []
    for image_id, (name, image, shapes) in enumerate(scenes, start=1):
        _save(image, root / split / name)
        images.append(dict(id=image_id, file_name=name, width=image.width, height=image.height))
        for label, outline, mask in shapes:
            annotations.append(
                dict(
                    id=len(annotations) + 1,
                    image_id=image_id,
                    category_id=label + 1,
                    bbox=[*outline.min(axis=0), *np.ptp(outline, axis=0)],
                    segmentation=[outline.flatten().tolist()],
                    area=int(mask.sum()),
                    iscrowd=0,
                )
            )
    categories = [dict(id=i, name=name) for i, name in enumerate(CLASSES, start=1)]
    coco = dict(info={}, images=images, annotations=annotations, categories=categories)
    (root / f'{split}.json').write_text(json.dumps(coco))
