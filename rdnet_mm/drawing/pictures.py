"""Draw labels and predictions over images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from matplotlib import colormaps, get_data_path
from matplotlib.colors import hsv_to_rgb
from PIL import Image, ImageDraw, ImageFont, ImageOps

#: The longer side of a contact sheet's cell, in pixels. Smaller images are enlarged to fit text.
CELL = 288


@dataclass
class Labels:
    """The ground truth or the prediction for one image. Each task fills only some fields.

    Attributes:
        pixels: (H, W), the class of each pixel. Values past the last class are left undrawn.
        classes: (K,), the class of each instance, or a classifier's top K classes.
        boxes: (K, 4) as left, top, right, bottom.
        masks: (K, H, W) booleans.
        scores: (K,).
    """

    pixels: np.ndarray | None = None
    classes: np.ndarray | None = None
    boxes: np.ndarray | None = None
    masks: np.ndarray | None = None
    scores: np.ndarray | None = None

    def coloured_classes(self) -> list[int]:
        """The classes that are drawn in colour. A classifier's result has only a caption."""
        if self.pixels is not None:
            return np.bincount(self.pixels.ravel()).nonzero()[0].tolist()
        return [] if self.boxes is None or self.classes is None else list(map(int, self.classes))


def palette(count: int) -> np.ndarray:
    """(count, 3) distinct RGB colours, as uint8."""
    index = np.arange(count)
    if count <= 20:
        colours = colormaps['tab20'](index * 2 % 20 + index // 10)[:, :3]
    else:
        colours = hsv_to_rgb(np.stack([index * 0.618 % 1, 1 - index % 3 / 4, 1 - index % 2 / 3], 1))
    return (colours * 255).round().astype(np.uint8)


def annotate(pixels: np.ndarray, labels: Labels, names: Sequence[str]) -> Image.Image:
    """An RGB image with `labels` drawn over it, enlarged if it is too small to write on."""
    colours, image = palette(len(names)), Image.fromarray(pixels)
    regions = labels.pixels
    if labels.masks is not None and labels.classes is not None:
        regions = np.full(pixels.shape[:2], len(names), dtype=np.uint16)
        for mask, label in zip(labels.masks[::-1], labels.classes[::-1], strict=True):
            regions[mask] = label
    if regions is not None:
        tint = Image.fromarray(colours.take(regions, axis=0, mode='clip'))
        image.paste(tint, mask=Image.fromarray((regions < len(names)) * np.uint8(165)))

    scale = max(CELL / max(image.size), 1)
    if scale > 1:
        size = round(image.width * scale), round(image.height * scale)
        image = image.resize(size, Image.Resampling.NEAREST)
    pen, font = ImageDraw.Draw(image), _font(image)
    for i, label in enumerate(() if labels.classes is None else labels.classes):
        colour, corner = tuple(colours[label].tolist()), (0, i * 1.3 * font.size)
        if labels.boxes is not None:
            box = (labels.boxes[i] * scale).tolist()
            pen.rectangle(box, outline=colour, width=max(int(font.size) // 7, 1))
            corner = max(box[0], 0), max(box[1], 0)
        caption = names[label] + ('' if labels.scores is None else f' {labels.scores[i]:.0%}')
        right, bottom = corner[0] + font.getlength(caption) + 4, corner[1] + 1.3 * font.size
        pen.rectangle((*corner, right, bottom), fill=colour)
        ink = 'black' if np.dot(colour, (0.3, 0.6, 0.1)) > 125 else 'white'
        pen.text((corner[0] + 2, corner[1]), caption, ink, font)
    return image


def with_legend(image: Image.Image, drawn: Sequence[Labels], names: Sequence[str]) -> Image.Image:
    """Add a legend of the class colours in `drawn` below `image`, if there are any."""
    classes = sorted({c for labels in drawn for c in labels.coloured_classes() if c < len(names)})
    if not classes:
        return image
    font, colours = _font(image), palette(len(names))
    line, places, x, y = 1.6 * font.size, [], 0.0, 0.0
    for label in classes:
        width = font.getlength(names[label]) + 1.7 * line
        x, y = (0, y + line) if x and x + width > image.width else (x, y)
        places.append((x + 0.3 * line, image.height + y + 0.35 * line))
        x += width
    page = Image.new('RGB', (image.width, round(image.height + y + 1.4 * line)), 'white')
    page.paste(image)
    pen = ImageDraw.Draw(page)
    for label, (x, y) in zip(classes, places, strict=True):
        pen.rectangle((x, y, x + 0.7 * line, y + 0.7 * line), tuple(colours[label].tolist()))
        pen.text((x + line, y), names[label], 'black', font)
    return page


def save_sheet(
    path: Path,
    images: Sequence[np.ndarray],
    rows: Mapping[str, Sequence[Labels]],
    names: Sequence[str],
) -> None:
    """Save a grid with a column for each image and a titled row for each set of labels."""
    cells = {
        title: [
            ImageOps.contain(annotate(image, labels, names), (CELL, CELL))
            for image, labels in zip(images, row, strict=True)
        ]
        for title, row in rows.items()
    }
    gap, header = 6, 30
    height = max(cell.height for row in cells.values() for cell in row) + header
    sheet = Image.new('RGB', (len(images) * (CELL + gap) + gap, len(rows) * height), 'white')
    for y, (title, row) in enumerate(cells.items()):
        ImageDraw.Draw(sheet).text((gap, y * height + gap), title, 'black', _typeface(18))
        for x, cell in enumerate(row):
            sheet.paste(cell, (gap + x * (CELL + gap), y * height + header))
    with_legend(sheet, [labels for row in rows.values() for labels in row], names).save(path)


def _font(image: Image.Image) -> ImageFont.FreeTypeFont:
    return _typeface(max(max(image.size) // 80, 13))


@cache
def _typeface(size: int) -> ImageFont.FreeTypeFont:
    """Use matplotlib's font, because Pillow's default font has no accented letters."""
    return ImageFont.truetype(Path(get_data_path(), 'fonts/ttf/DejaVuSans.ttf'), size)
