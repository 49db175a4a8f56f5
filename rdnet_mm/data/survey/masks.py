"""Survey a folder of images and masks."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rdnet_mm.data.formats import cityscapes
from rdnet_mm.data.formats.class_names import label_map, pixel_values, plain_names
from rdnet_mm.data.formats.labelled import refuse_many_left_out
from rdnet_mm.data.formats.mask_classes import MaskClasses, by_colour, count_pixels, find_classes
from rdnet_mm.data.formats.mask_pairs import split_pairs
from rdnet_mm.data.formats.mask_shapes import has_blended_edges, region_sizes, thinning_step
from rdnet_mm.data.formats.masks import Mask, MaskSummary, Value, read_mask, summarise, to_labels
from rdnet_mm.data.images import size_mismatch
from rdnet_mm.data.survey.summary import Hints, Survey, for_each, read_sizes
from rdnet_mm.errors import UserError, repeats, some

_SAMPLES = 8


def survey_masks(root: Path, hints: Hints, files: Sequence[str]) -> Survey:
    data = split_pairs(root, files, hints.seed, hints.drawn, hints.skip_unlabelled)
    if not hints.skip_unlabelled:
        refuse_many_left_out(root, data)
    pairs = {image: mask for split in data.splits.values() for image, mask in split.items()}
    paths, training = [root / mask for mask in pairs.values()], len(data.splits['train'])
    masks, sizes = summarise(paths), read_sizes(root, list(pairs), hints)
    for image, mask, size in zip(pairs, masks, sizes, strict=True):
        if mask.size != size:
            raise UserError(size_mismatch(root / image, size, pairs[image], mask.size))

    # Blending adds values, so the mask that has the most is examined too.
    measured = range(0, training, -(-training // _SAMPLES) or 1)
    richest = max(range(len(masks)), key=lambda index: len(masks[index].entries))
    samples = {index: _sample(paths[index], hints) for index in {*measured, richest}}
    layout, names, ignored = _known_classes(root, files, paths[0].name, masks, hints)
    found = find_classes(paths, masks, names, ignored)
    object_sizes = {}
    for index in measured:
        thinned, step = samples[index]
        labels = to_labels(thinned, paths[index], found.values, found.ignored)
        object_sizes[index] = region_sizes(labels, step)

    pixels = count_pixels(masks[:training], found.in_colour)
    total = pixels.total() or 1
    arguments: dict[str, Any] = {'mask_values': found.values, 'ignored_values': found.ignored}
    if hints.skip_unlabelled:
        arguments['skip_unlabelled'] = True
    return Survey(
        'seg',
        found.names,
        [f'mask value {v}, {pixels[v] / total:.1%} of pixels' for v in found.values],
        {split: len(items) for split, items in data.splits.items()},
        data.source,
        sizes[:training],
        for_each(data.splits, **arguments, seed=hints.seed, drawn=data.drawn),
        notes=_notes(found, masks, pixels),
        layout=layout,
        files={split: list(items) for split, items in data.splits.items()},
        left_out=data.left_out,
        object_sizes=object_sizes,
        counts=[pixels[value] for value in found.values],
    )


def _sample(path: Path, hints: Hints) -> tuple[Mask, int]:
    """Check a mask's edges, and return a copy that is thinned to a small size, with its stride."""
    mask = read_mask(path)
    are_stated = hints.classes and all('=' in name for name in hints.classes)
    if not are_stated and has_blended_edges(mask.pixels):
        raise UserError(
            f'The mask {path} has smoothed edges, with values between those of the classes that '
            'meet there. Resize masks with nearest-neighbour interpolation. If these are thin '
            'classes, give every class its value with `--classes NAME=VALUE …`.'
        )
    step = thinning_step(mask.pixels)
    return replace(mask, pixels=mask.pixels[::step, ::step].copy()), step


def _known_classes(
    root: Path, files: Sequence[str], mask_name: str, masks: Sequence[MaskSummary], hints: Hints
) -> tuple[str, Sequence[str] | None, Sequence[Value] | None]:
    """The layout, and the names and ignored values that the flags or else the folder give."""
    if hints.classes:
        return 'masks', hints.classes, hints.ignored
    if names := plain_names(root, files):
        return 'masks', names, hints.ignored
    if entries := label_map(root, files):
        return 'CVAT masks', _from_label_map(entries, masks), hints.ignored
    if values := pixel_values(root, files):
        return 'Roboflow masks', [f'{name}={v}' for v, name in values.items()], hints.ignored
    if known := cityscapes.class_values(root, mask_name):
        (classes, void), used = known, set(count_pixels(masks, in_colour=False))
        if used <= {*classes.values(), *void} and not used <= {*void}:
            names = [f'{name}={value}' for name, value in classes.items()]
            return 'Cityscapes', names, [*void, *(hints.ignored or ())]
    return 'masks', None, hints.ignored


def _from_label_map(
    entries: Sequence[tuple[str, str | None]], masks: Sequence[MaskSummary]
) -> list[str]:
    """CVAT paints each class in its colour. In a mask of numbers, a class is its line's number."""
    colours = [colour for _, colour in entries]
    are_listed = count_pixels(masks, in_colour=True).keys() <= set(colours)
    if not all(colours) or not (by_colour(masks) or are_listed):
        return [name for name, _ in entries]
    if shared := repeats(colours):
        raise UserError(
            f'{some([name for name, colour in entries if colour == shared[0]])} have the same '
            f'colour, {shared[0]}. Give each its own in CVAT, and export the masks again.'
        )
    return [f'{name}={colour}' for name, colour in entries]


def _notes(found: MaskClasses, masks: Sequence[MaskSummary], pixels: Counter[Value]) -> list[str]:
    notes = ['No mask value is ignored. If one means "unlabelled", pass it as `--ignore-label`.']
    if found.ignored:
        share = sum(pixels[value] for value in found.ignored) / (pixels.total() or 1)
        what = 'value {} is' if len(found.ignored) == 1 else 'values {} are'
        notes = [f'Mask {what.format(some(found.ignored, 16))} ignored ({share:.1%} of pixels).']
    tags = {mask.no_data for mask in masks}
    return notes + [
        f'Mask value {value} is a class, though the files tag it as no-data. '
        f'If it means "unlabelled", pass `--ignore-label {value}`.'
        for value in found.values
        if value in tags
    ]
