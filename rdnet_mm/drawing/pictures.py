"""Draw labels and predictions over images."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import compress
from math import ceil, sqrt
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps, get_data_path
from matplotlib.colors import hsv_to_rgb
from PIL import Image, ImageDraw, ImageFont

from rdnet_mm.data.bands import displayable
from rdnet_mm.data.labels import Labels
from rdnet_mm.data.tiles import Shape, chunks, shape_of, zoomed

#: The longer side of a contact sheet's cell, in pixels. Smaller images are enlarged to fit text.
CELL = 288
#: The opacity of a mask's colour, out of 255.
_TINT = np.uint8(165)


def palette(count: int) -> np.ndarray:
    """(count, 3) distinct RGB colours, as uint8."""
    index = np.arange(count)
    if count <= 20:
        colours = colormaps['tab20'](index * 2 % 20 + index // 10)[:, :3]
    else:
        colours = hsv_to_rgb(np.stack([index * 0.618 % 1, 1 - index % 3 / 4, 1 - index % 2 / 3], 1))
    return (colours * 255).round().astype(np.uint8)


def annotate(
    pixels: np.ndarray, labels: Labels, names: Sequence[str], longest: int | None = None
) -> Image.Image:
    """A picture of (H, W, bands) pixels, with `labels` drawn over it.

    Args:
        longest: The picture's longer side. By default only images too small for text are resized.
    """
    return _draw(pixels, labels, names, _picture_shape(pixels, longest), 0)


def overlay(
    pixels: np.ndarray,
    labels: Labels,
    names: Sequence[str],
    longest: int | None = None,
    keep_shape: bool = False,
) -> Image.Image:
    """`annotate`, with a legend of the classes below the image.

    Args:
        keep_shape: Put the legend over the image instead, and only if there are no captions.
    """
    shape = _picture_shape(pixels, longest)
    listed = [] if keep_shape and labels.pixels is None else _coloured_classes([labels], names)
    legend = _legend(listed, names, shape)
    page = _draw(pixels, labels, names, shape, 0 if keep_shape else legend.height)
    page.paste(legend, (0, max(page.height - legend.height, shape[0] // 2)))
    return page


def save_sheet(
    path: Path,
    images: Sequence[np.ndarray],
    rows: Mapping[str, Sequence[Labels]],
    names: Sequence[str],
) -> None:
    """Save a grid with a column for each image and a titled row for each set of labels."""
    cells = {
        title: [annotate(*shown, names, CELL) for shown in zip(images, row, strict=True)]
        for title, row in rows.items()
    }
    gap, header = 6, 30
    step = max(cell.height for row in cells.values() for cell in row) + header
    height, width = len(rows) * step, len(images) * (CELL + gap) + gap
    sheet = Image.new('RGB', (width, height), 'white')
    for y, (title, row) in enumerate(cells.items()):
        ImageDraw.Draw(sheet).text((gap, y * step + gap), title, 'black', _typeface(18))
        for x, cell in enumerate(row):
            sheet.paste(cell, (gap + x * (CELL + gap), y * step + header))
    drawn = [labels for row in rows.values() for labels in row]
    legend = _legend(_coloured_classes(drawn, names), names, (height, width))
    page = Image.new('RGB', (width, height + legend.height), 'white')
    page.paste(sheet)
    page.paste(legend, (0, height))
    page.save(path)


def _picture_shape(pixels: np.ndarray, longest: int | None = None) -> Shape:
    shape = pixels.shape[0], pixels.shape[1]
    zoom = (longest or max(CELL, *shape)) / max(shape)
    return zoomed(shape, (zoom, zoom))


def _draw(
    pixels: np.ndarray, labels: Labels, names: Sequence[str], shape: Shape, footer: int
) -> Image.Image:
    """The labelled image at `shape`, above `footer` white rows."""
    height, width = pixels.shape[:2]
    colours = palette(len(names))
    # A large picture is made once, with its footer, because a copy could take gigabytes.
    page = Image.new('RGB', (shape[1], shape[0] + footer), 'white')
    canvas = page if shape == (height, width) else Image.new('RGB', (width, height))
    for rows in chunks(height, width):
        strip = Image.fromarray(displayable(pixels, rows))
        if labels.pixels is not None:
            regions = labels.pixels[rows]
            tint = Image.fromarray(colours.take(regions, axis=0, mode='clip'))
            strip.paste(tint, mask=Image.fromarray((regions < len(names)) * _TINT))
        canvas.paste(strip, (0, rows.start))
    _tint_instances(canvas, labels, colours)
    if canvas is not page:
        page.paste(canvas.resize(shape[::-1], Image.Resampling.BOX))
    if labels.classes is not None and len(labels.classes):
        _write_on(page, shape, max(shape) / max(height, width), labels, names)
    return page


def _tint_instances(canvas: Image.Image, labels: Any, colours: np.ndarray) -> None:
    for i, mask in reversed(list(enumerate(labels.run_lengths or ()))):
        rows, columns = bounds = mask.bounds()
        for part in chunks(*shape_of(bounds)):
            top, bottom = rows.start + part.start, rows.start + part.stop
            opacity = Image.fromarray(mask.pixels((slice(top, bottom), columns)) * _TINT)
            canvas.paste(tuple(colours[labels.classes[i]].tolist()), (columns.start, top), opacity)


def _write_on(
    page: Image.Image, shape: Shape, zoom: float, labels: Any, names: Sequence[str]
) -> None:
    """Draw the boxes and their captions, or a classifier's captions."""
    colours = [tuple(colour) for colour in palette(len(names))[labels.classes].tolist()]
    captions = [names[label] for label in labels.classes]
    if labels.scores is not None:
        captions = [f'{n} {score:.0%}' for n, score in zip(captions, labels.scores, strict=True)]
    # With many objects the text shrinks, so that it covers about a tenth of the picture at most.
    roomy = sqrt(0.1 * shape[0] * shape[1] / (0.8 * sum(map(len, captions)) + 1))
    size = max(min(_text_size(shape), int(roomy)), 11)
    pen, font, line = ImageDraw.Draw(page), _typeface(size), ceil(1.3 * size)
    widths = [ceil(font.getlength(caption)) + 4 for caption in captions]
    if labels.boxes is None:
        corners: Any = [(0, i * line) for i in range(len(captions))]
    else:
        # An outline goes around its box, so that it hides nothing of a tiny object.
        thickness = max(size // 6, 1)
        boxes = (labels.boxes * zoom).round() + thickness * np.array([-1, -1, 1, 1])
        boxes = boxes.clip(0, shape[::-1] * 2).astype(int).tolist()
        for (left, top, right, bottom), colour in zip(boxes[::-1], colours[::-1], strict=True):
            outline = left, top, max(right - 1, left), max(bottom - 1, top)
            pen.rectangle(outline, outline=colour, width=thickness)
        corners = _place_captions(boxes, widths, line, shape)
    for corner, caption, width, colour in zip(corners, captions, widths, colours, strict=True):
        if corner:
            x, y = corner
            pen.rectangle((x, y, x + width - 1, y + line - 1), fill=colour)
            ink = 'black' if np.dot(colour, (0.3, 0.6, 0.1)) > 125 else 'white'
            pen.text((x + 2, y), caption, ink, font)


def _place_captions(
    boxes: list[list[int]], widths: list[int], line: int, shape: Shape
) -> Iterator[tuple[int, int] | None]:
    """Each caption's corner beside its box. None if it would hide a caption or a small object."""
    cell = max(line // 4, 1)
    taken = np.zeros((shape[0] // cell + 2, shape[1] // cell + 2), bool)

    def cells(left: int, top: int, right: int, bottom: int) -> np.ndarray:
        rows, columns = (slice(a // cell, b // cell) for a, b in ((top, bottom), (left, right)))
        return taken[rows, columns]

    small = [min(right - left, bottom - top) < 2 * line for left, top, right, bottom in boxes]
    for left, top, right, bottom in compress(boxes, small):
        cells(left, top, max(right, left + cell), max(bottom, top + cell))[:] = True
    for (left, top, right, bottom), width, is_small in zip(boxes, widths, small, strict=True):
        choices = [(left, top - line), (left, top), (left, bottom)]
        if is_small:  # beside a large box, a caption would seem to belong to a neighbour
            choices += [(right, top), (left - width, top)]
        for x, y in choices:
            x = max(min(x, shape[1] - width), 0)
            covered = cells(x, max(y, 0), x + width, y + line)
            if 0 <= y <= max(shape[0] - line, 0) and not covered.any():
                covered[:] = True
                yield x, y
                break
        else:
            yield None


def _coloured_classes(drawn: Sequence[Labels], names: Sequence[str]) -> list[int]:
    """The classes that are drawn in colour. A classifier's result has only captions."""
    classes: set[int] = set()
    for labels in drawn:
        if labels.pixels is not None:
            for rows in chunks(*labels.pixels.shape):
                classes.update(np.bincount(labels.pixels[rows].ravel()).nonzero()[0].tolist())
        elif labels.boxes is not None and labels.classes is not None:
            classes.update(map(int, labels.classes))
    return sorted(label for label in classes if label < len(names))


def _legend(classes: Sequence[int], names: Sequence[str], shape: Shape) -> Image.Image:
    """The colours of `classes`, for a picture of this shape. It has no rows if there are none."""
    font, colours = _typeface(_text_size(shape)), palette(len(names))
    line, places, x, y, right = 1.6 * font.size, [], 0.0, 0.0, 0.0
    for label in classes:
        width = font.getlength(names[label]) + 1.7 * line
        x, y = (0, y + line) if x and x + width > shape[1] else (x, y)
        places.append((x + 0.3 * line, y + 0.35 * line))
        x += width
        right = max(right, x)
    legend = Image.new('RGB', (ceil(right), round(y + 1.4 * line) if classes else 0), 'white')
    pen = ImageDraw.Draw(legend)
    for label, (x, y) in zip(classes, places, strict=True):
        pen.rectangle((x, y, x + 0.7 * line, y + 0.7 * line), tuple(colours[label].tolist()))
        pen.text((x + line, y), names[label], 'black', font)
    return legend


def _text_size(shape: Shape) -> int:
    """Large enough to read when the whole picture is on a screen, unless it is a narrow strip."""
    return max(min(max(shape) // 80, min(shape) // 16), 13)


@cache
def _typeface(size: int) -> ImageFont.FreeTypeFont:
    """Use matplotlib's font, because Pillow's default font has no accented letters."""
    return ImageFont.truetype(Path(get_data_path(), 'fonts/ttf/DejaVuSans.ttf'), size)
