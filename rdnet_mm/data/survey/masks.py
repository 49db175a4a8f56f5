"""Survey a folder of images and masks."""

from pathlib import Path
from typing import Any

from rdnet_mm.data.files import read_lines
from rdnet_mm.data.formats import mask_classes
from rdnet_mm.data.formats.mask_pairs import split_pairs
from rdnet_mm.data.formats.masks import summarise
from rdnet_mm.data.images import size_mismatch
from rdnet_mm.data.survey.summary import Hints, Survey, for_each, read_sizes
from rdnet_mm.errors import UserError

_NAME_FILES = ('class_names.txt', 'classes.txt', 'labels.txt')


def survey_masks(root: Path, hints: Hints) -> Survey:
    splits, source = split_pairs(root, hints.seed, hints.skip_unlabelled)
    pairs = [pair for split in splits.values() for pair in split]
    paths = [root / pair.mask for pair in pairs]
    masks, sizes = summarise(paths), read_sizes(root, [p.image for p in pairs], hints)
    for pair, mask, size in zip(pairs, masks, sizes, strict=True):
        if mask.size != size:
            raise UserError(size_mismatch(root / pair.image, size, pair.mask, mask.size))
    found = mask_classes.find_classes(paths, masks, hints.classes or _names(root), hints.ignored)
    pixels = mask_classes.count_pixels(masks[: len(splits['train'])], found.in_colour)
    total = pixels.total()
    arguments: dict[str, Any] = {'mask_values': found.values, 'ignored_values': found.ignored}
    if hints.skip_unlabelled:
        arguments['skip_unlabelled'] = True
    notes = [
        f'Mask value {value} is ignored ({pixels[value] / total:.1%} of pixels).'
        for value in found.ignored
    ]
    hint = 'No mask value is ignored. If one means "unlabelled", pass it as `--ignore-label`.'
    return Survey(
        'seg',
        found.names,
        [f'mask value {v}, {pixels[v] / total:.1%} of pixels' for v in found.values],
        {split: len(items) for split, items in splits.items()},
        source,
        sizes[: len(splits['train'])],
        for_each(splits, **arguments, seed=hints.seed),
        notes=notes or [hint],
        layout='masks',
        files={split: [pair.image for pair in items] for split, items in splits.items()},
        counts=[pixels[value] for value in found.values],
    )


def _names(root: Path) -> list[str] | None:
    for file in filter(Path.is_file, (root / name for name in _NAME_FILES)):
        return [line for line in read_lines(file) if line != '__ignore__']
    return None
