"""Work out from all of a data set's masks what their values mean."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path

from rdnet_mm.data.formats.coco import BACKGROUND
from rdnet_mm.data.formats.masks import IGNORE, MaskSummary, Value, unknown_value
from rdnet_mm.errors import UserError, some

_WHITE = (255, 65535)
_MOST_UNNAMED = 64  # a mask with more scattered values than this was probably smoothed


@dataclass
class MaskClasses:
    names: list[str]
    values: list[Value]
    ignored: list[Value]
    in_colour: bool


def count_pixels(masks: Sequence[MaskSummary], in_colour: bool) -> Counter[Value]:
    pixels: Counter[Value] = Counter()
    for mask in masks:
        for number, colour, area in mask.entries:
            pixels[f'#{colour:06x}' if in_colour or number is None else number] += area
    return pixels


def _by_colour(masks: Sequence[MaskSummary]) -> bool:
    """Whether colours tell the classes apart where numbers cannot."""
    if any(mask.entries[0][0] is None for mask in masks):
        return True
    palettes = {entry[:2] for mask in masks if mask.mode == 'P' for entry in mask.entries}
    # An optimiser renumbers each file's palette, and may turn only some grey files into palettes.
    renumbered = len({number for number, _ in palettes}) < len(palettes)
    all_grey = all(colour == (colour & 0xFF) * 0x010101 for _, colour in palettes)
    unlike_grey = any(number != colour & 0xFF for number, colour in palettes)
    return renumbered or (all_grey and unlike_grey and any(mask.mode != 'P' for mask in masks))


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
    """
    names, stated = _parse_names(names)
    in_colour = _by_colour(masks) or any(isinstance(v, str) for v in [*stated, *(ignored or ())])
    pixels: Counter[Value] = Counter()
    example: dict[Value, Path] = {}
    for path, mask in zip(paths, masks, strict=True):
        for number, colour, area in mask.entries:
            value = f'#{colour:06x}' if in_colour or number is None else number
            pixels[value] += area
            example.setdefault(value, path)

    found = sorted(pixels)
    if in_colour and any(isinstance(value, int) for value in [*stated, *(ignored or ())]):
        raise UserError(f'These masks are in colour. Give values as colours: {some(found)}.')
    if ignored is None:
        ignored = [] if in_colour else _default_ignored(pixels, masks, names, stated)
    used = [value for value in found if value not in ignored]
    if names and not (stated or in_colour):
        names = _without_ignored(names, used, ignored)
    values = stated or _values(used, names, ignored, in_colour)
    for value in used:
        if value not in values:
            raise unknown_value(example[value], value, len(values))
    if not 2 <= len(values) <= IGNORE:
        raise UserError(
            f'The masks give {len(values)} class(es): {some(values)}. There must be from 2 '
            'to 255, and the background counts as one.'
        )
    return MaskClasses(list(names or map(str, values)), values, list(ignored), in_colour)


def parse_value(text: str) -> Value:
    text = text.strip().lower()
    if text.isdecimal():
        return int(text)
    if len(text) == 7 and text[0] == '#' and set(text[1:]) <= set('0123456789abcdef'):
        return text
    raise UserError(f'{text!r} is not a mask value. Give a number, or a colour as #rrggbb.')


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
    return all(isinstance(v, int) and v < 2 * len(values) + 32 for v in values)


def _default_ignored(
    pixels: Counter[Value],
    masks: Sequence[MaskSummary],
    names: Sequence[str] | None,
    stated: Sequence[Value],
) -> list[Value]:
    """Decide whether white (255 or 65535) means "unlabelled". Raise if the masks cannot tell."""
    white = max(pixels)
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
    numbers = ({entry[0] for entry in mask.entries} - {0} for mask in masks)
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
    if not listed or any(int(value) >= len(names) for value in used):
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
