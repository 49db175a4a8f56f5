"""Draw labels and predictions over images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import hsv_to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle


@dataclass
class Labels:
    """What is said about one image. Each task fills its own fields.

    Attributes:
        pixels: (H, W), the class of each pixel. Values past the last class are left undrawn.
        classes: (K,), of each instance, or the image's own.
        boxes: (K, 4) as left, top, right, bottom.
        masks: (K, H, W) booleans.
        scores: (K,).
    """

    pixels: np.ndarray | None = None
    classes: np.ndarray | None = None
    boxes: np.ndarray | None = None
    masks: np.ndarray | None = None
    scores: np.ndarray | None = None


def palette(count: int) -> np.ndarray:
    """(count, 3) distinct colours, as bytes."""
    index = np.arange(count)
    if count <= 20:
        colours = colormaps['tab20'](index * 2 % 20 + index // 10)[:, :3]
    else:
        colours = hsv_to_rgb(np.stack([index * 0.618 % 1, 1 - index % 3 / 4, 1 - index % 2 / 3], 1))
    return (colours * 255).round().astype(np.uint8)


def draw(axes: Axes, image: np.ndarray, labels: Labels, names: Sequence[str]) -> set[int]:
    """Show an RGB `image` with `labels` over it. Returns the classes that need a legend."""
    colours = palette(len(names))
    pixels = labels.pixels
    if labels.masks is not None and labels.classes is not None:
        pixels = np.full(image.shape[:2], len(names))
        for mask, label in zip(labels.masks[::-1], labels.classes[::-1], strict=True):
            pixels[mask] = label
    shown: set[int] = set()
    if pixels is not None:
        known = pixels < len(names)
        image = image.copy()
        image[known] = 0.35 * image[known] + 0.65 * colours[pixels[known]]
        shown.update(np.unique(pixels[known]).tolist())
    axes.imshow(image, extent=(0, image.shape[1], image.shape[0], 0))
    axes.set(xticks=[], yticks=[])
    if labels.classes is None:
        return shown
    captions = [
        names[label] + ('' if labels.scores is None else f' {labels.scores[i]:.0%}')
        for i, label in enumerate(labels.classes)
    ]
    if labels.boxes is None:
        axes.set_xlabel('\n'.join(captions), parse_math=False)
        return shown
    for box, label, caption in zip(labels.boxes, labels.classes, captions, strict=True):
        colour = colours[label] / 255
        axes.add_patch(Rectangle(box[:2], *(box[2:] - box[:2]), fill=False, edgecolor=colour))
        plate = dict(facecolor=colour, edgecolor='none', pad=1)
        axes.text(*box[:2], caption, size=7, va='top', bbox=plate, clip_on=True, parse_math=False)
    return shown


def save_sheet(
    path: Path,
    images: Sequence[np.ndarray],
    rows: Mapping[str, Sequence[Labels]],
    names: Sequence[str],
) -> None:
    """Save a grid with a column for each image and a titled row for each set of labels."""
    aspect = float(np.median([image.shape[0] / image.shape[1] for image in images]))
    size = 2.2 * len(images), 2.2 * aspect * len(rows) + 0.7
    figure = Figure(figsize=size, layout='constrained')
    grid = figure.subplots(len(rows), len(images), squeeze=False)
    shown: set[int] = set()
    for line, (title, row) in zip(grid, rows.items(), strict=True):
        for axes, image, labels in zip(line, images, row, strict=True):
            shown |= draw(axes, image, labels, names)
        line[0].set_ylabel(title)
    add_legend(figure, shown, names)
    figure.savefig(path, dpi=100)


def add_legend(figure: Figure, classes: set[int], names: Sequence[str]) -> None:
    if classes:
        colours = palette(len(names)) / 255
        keys = [Patch(color=colours[i]) for i in sorted(classes)]
        columns = max(int(figure.get_figwidth() / 1.6), 1)
        captions = [names[i] for i in sorted(classes)]
        legend = figure.legend(keys, captions, loc='outside lower center', ncols=columns)
        for text in legend.get_texts():
            text.set_parse_math(False)
