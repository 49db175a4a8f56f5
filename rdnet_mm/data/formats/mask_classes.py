"""Work out from all of a data set's masks what their values mean."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import Any

from rdnet_mm.data.formats.coco import BACKGROUND
from rdnet_mm.data.formats.masks import (
    IGNORE,
    MOST_VALUES,
    MaskSummary,
    Value,
    as_value,
    colour_value,
    is_colour,
    unknown_value,
)
from rdnet_mm.errors import UserError, some

_WHITE = (255, 65535)
_MOST_UNNAMED = 64  # a mask with more scattered values than this was probably smoothed
_HIGHEST_NO_DATA = -99  # as -9999 and -32768. The value -1 may well be a class


@dataclass
class MaskClasses:
    names: list[str]
    values: list[Value]
    ignored: list[Value]
    in_colour: bool


def count_pixels(masks: Sequence[MaskSummary], in_colour: bool) -> Counter[Value]:
    pixels: Counter[Value] = Counter()
    for mask in masks:
        for value, area in _areas(mask, in_colour):
            pixels[value] += area
    return pixels


def _areas(mask: MaskSummary, in_colour: bool) -> Iterator[tuple[Any, int]]:
    for number, colour, area in mask.entries:
        yield colour_value(colour) if in_colour and colour is not None else number, area


def by_colour(masks: Sequence[MaskSummary]) -> bool:
    """Whether colours tell the classes apart where numbers cannot."""
    if any(mask.entries[0][0] is None for mask in masks):
        return True
    palettes: set[Any] = {entry[:2] for mask in masks if mask.has_palette for entry in mask.entries}
    # An optimiser renumbers each file's palette, and may turn only some grey files into palettes.
    renumbered = len({number for number, _ in palettes}) < len(palettes)
    all_grey = all(colour == (colour & 0xFF) * 0x010101 for _, colour in palettes)
    unlike_grey = any(number != colour & 0xFF for number, colour in palettes)
    return renumbered or (all_grey and unlike_grey and not all(mask.has_palette for mask in masks))


def find_classes(
    paths: Sequence[Path],
    masks: Sequence[MaskSummary],
    names: Sequence[str] | None,
    ignored: Sequence[Value] | None,
) -> MaskClasses:
    """Decide which value is which class, or raise where the files leave that open.

    Args:
        names: The classes in order. Each may be 'NAME=VALUE', for a number or '#rrggbb'.
        ignored: Values that mean "unlabelled". By default 255, unless the masks are binary.
            NaN and values such as -9999 are ignored in any case, unless a name claims them.
    """
    names, stated = _parse_names(names)
    in_colour = by_colour(masks) or any(map(is_colour, [*stated, *(ignored or ())]))
    for path, mask in zip(paths, masks, strict=True):
        _check_mask(path, mask, in_colour)
    pixels = count_pixels(masks, in_colour)
    found: list[Value] = sorted(pixels, key=lambda value: (value == 'nan', value))
    if in_colour and not all(map(is_colour, [*stated, *(ignored or ())])):
        raise UserError(f'These masks are in colour. Give values as colours: {some(found)}.')
    no_data = [] if in_colour else _no_data(found, masks, stated, ignored)
    if ignored is None and not in_colour:
        with_data = Counter({value: pixels[value] for value in found if value not in no_data})
        ignored = _default_ignored(with_data, masks, names, stated)
    ignored = list(dict.fromkeys([*(ignored or ()), *no_data]))
    if stated and names:  # a file of names may list a value that the user ignores
        names = [name for name, value in zip(names, stated, strict=True) if value not in ignored]
        stated = [value for value in stated if value not in ignored]
    used = [value for value in found if value not in ignored]
    if names and not (stated or in_colour):
        names = _without_ignored(names, used, ignored)
    values = stated or _values(used, names, ignored, in_colour)
    if unknown := set(used) - set(values):
        for path, mask in zip(paths, masks, strict=True):
            if strays := [value for value, _ in _areas(mask, in_colour) if value in unknown]:
                raise unknown_value(path, strays[0], len(values))
    if not 2 <= len(values) <= IGNORE:
        raise UserError(
            f'The masks give {len(values)} class(es): {some(values)}. There must be from 2 '
            'to 255, and the background counts as one.'
        )
    return MaskClasses(list(names or map(str, values)), values, ignored, in_colour)


def _check_mask(path: Path, mask: MaskSummary, in_colour: bool) -> None:
    if len(mask.entries) > MOST_VALUES:
        raise UserError(
            f'The mask {path} holds over {MOST_VALUES:,} different values, so it was smoothed, or '
            'it holds probabilities or instance ids. Save masks with one value for each class.'
        )
    if in_colour and mask.entries[0][1] is None:
        raise UserError(
            f'The mask {path} holds numbers, but the classes are colours in other masks or in the '
            'flags. Save all the masks in one way.'
        )


def parse_value(text: str) -> Value:
    text = text.strip().lower()
    if re.fullmatch('#[0-9a-f]{6}', text):
        return text
    try:
        return as_value(float(text))
    except ValueError:
        raise UserError(
            f'{text!r} is not a mask value. Give a number, nan, or a colour as #rrggbb.'
        ) from None


def _parse_names(names: Sequence[str] | None) -> tuple[list[str] | None, list[Value]]:
    if not names:
        return None, []
    if not all('=' in name for name in names):
        return list(names), []
    parts = [name.rpartition('=') for name in names]
    values = [parse_value(part[2]) for part in parts]
    if len(set(values)) < len(values):
        raise UserError('--classes gives one mask value to two classes.')
    return [part[0] for part in parts], values


def _are_indices(values: Sequence[Value]) -> bool:
    """Whether values look like class indices (0, 1, 2) and not like grey levels (0, 128, 255)."""
    return all(isinstance(v, int) and 0 <= v < 2 * len(values) + 32 for v in values)


def _no_data(
    found: Sequence[Value],
    masks: Sequence[MaskSummary],
    stated: Sequence[Value],
    ignored: Sequence[Value] | None,
) -> list[Value]:
    """The values that mark pixels with no data. Raise for a negative one that may be a class."""
    tagged = {mask.no_data for mask in masks} if ignored is None and len(found) > 2 else set()
    no_data = [
        value
        for value in found
        # Rasterised labels often have their background, 0, tagged as no-data.
        if value == 'nan' or float(value) <= _HIGHEST_NO_DATA or (value in tagged and value != 0)
    ]
    negative = [v for v in found if float(v) < 0 and v not in (*no_data, *stated)]
    if negative and ignored is None and not stated:
        raise UserError(
            f'The masks hold {some(found, 8)}. Is {negative[0]} a class? If so, pass '
            f'`--ignore-label none`. If it means "unlabelled", pass `--ignore-label {negative[0]}`.'
        )
    return [value for value in no_data if value not in stated]


def _default_ignored(
    pixels: Counter[Value],
    masks: Sequence[MaskSummary],
    names: Sequence[str] | None,
    stated: Sequence[Value],
) -> list[Value]:
    """Decide whether white (255 or 65535) means "unlabelled". Raise if the masks cannot tell."""
    white = max(pixels, default=0)
    rest = [value for value in sorted(pixels) if value != white]
    if white not in _WHITE or white in stated:
        return []
    if not names and len(rest) > 8 and pixels[0] + pixels[white] > 0.9 * pixels.total():
        raise UserError(
            f'The masks are nearly all 0 and {white}, with {len(rest) - 1} values in between: '
            'smoothed edges, it seems. Threshold them, or name every class in `--classes`.'
        )
    if rest == [0] and (not names or len(names) == 2):
        return []  # black and white
    # An ignore label appears in masks with other classes. If white never does, it may be a class.
    numbers = ({entry[0] for entry in mask.entries if entry[0] in pixels} - {0} for mask in masks)
    keeps_apart = not any(white in own and len(own) > 1 for own in numbers)
    is_void = _are_indices(rest) or (names and len(names) != len(pixels))
    if stated or (is_void and not keeps_apart):
        return [white]
    if names and not is_void:
        return []
    raise UserError(
        f'The masks hold {some(rest, 8)} and {white}. Is {white} a class? If so, pass '
        f'`--ignore-label none`. If it means "unlabelled", pass `--ignore-label {white}`.'
    )


def _without_ignored(names: list[str], used: list[Value], ignored: Sequence[Value]) -> list[str]:
    """Drop the names that stand for ignored values. A user's list may or may not include them."""
    if used == [*range(len(names) + 1)]:
        raise UserError(
            f'The masks hold 0 to {len(names)}, one value more than the classes ({some(names)}). '
            'If 0 is the background, pass `--classes background` and then the rest. If a value '
            'means "unlabelled", pass it as `--ignore-label`.'
        )
    listed = [i for i in range(len(names)) if i in ignored]
    if not listed or any(float(value) >= len(names) for value in used):
        return names
    if all(BACKGROUND.fullmatch(names[i]) for i in listed):
        return [name for i, name in enumerate(names) if i not in listed]
    raise UserError(
        f'Is {names[listed[0]]!r} the ignored value {listed[0]}, or a class? The masks fit both. '
        'Pass `--classes NAME=VALUE …`.'
    )


def _values(
    used: list[Value], names: Sequence[str] | None, ignored: Sequence[Value], in_colour: bool
) -> list[Value]:
    """The mask value of each class, when `--classes NAME=VALUE` was not given."""
    if not names:
        if used and _are_indices(used):  # a class may happen to be in no mask
            return _span(used, ignored)
        if len(used) > _MOST_UNNAMED:
            raise UserError(
                f'The masks hold {len(used)} different values, so they may have been resized or '
                'smoothed. If each is a class, name them in `--classes`.'
            )
        return used
    greys = all(str(value)[1:3] * 3 == str(value)[1:] for value in used)  # these have an order
    if in_colour and not (greys and len(used) == len(names)):
        raise UserError(
            'These masks are in colour, and names alone do not say which is which. Pass '
            f'`--classes NAME=#rrggbb …` for {some(used, 12)}.'
        )
    # Class indices have no gaps, so a value after a gap is a stray and not the last class.
    if len(used) != len(names) or (_are_indices(used) and used != _span(used, ignored)):
        return list(islice((value for value in count() if value not in ignored), len(names)))
    return used


def _span(used: list[Value], ignored: Sequence[Value]) -> list[Value]:
    return [v for v in range(int(used[0]), int(used[-1]) + 1) if v not in ignored]
