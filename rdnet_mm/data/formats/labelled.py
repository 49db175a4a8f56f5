"""Images that have one label each, a mask or a class: their splits, and the files left out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rdnet_mm.data.files import FIRST_SUFFIXES, LeftOut, unreadable_images, with_suffix
from rdnet_mm.data.splits import draw_split, split_in, val_split
from rdnet_mm.errors import UserError, some

#: The reasons for leaving a file out that are no sign of a mistake, however many files have them.
UNLABELLED_TEST = 'it is a test image with no label'
UNLABELLED_UNLISTED = 'it has no label, and no split lists it'
NOT_A_CLASS_MASK = 'it is neither an image nor a class mask'
UNSELECTED = 'its class is not among those selected'
_EXPECTED = UNLABELLED_TEST, UNLABELLED_UNLISTED, NOT_A_CLASS_MASK, UNSELECTED
_MOST_LEFT_OUT = 0.25


@dataclass
class LabelledImages:
    """A data set's images by split. Paths are relative to its root.

    Attributes:
        splits: For each image, its mask or the name of its class. There is always 'train' and
            'val', and there is 'test' if that is not used for validation.
        source: The split that 'val' came from, or None if it was drawn.
        drawn: The data set argument that gives these splits again.
    """

    splits: dict[str, dict[str, str]]
    source: str | None
    drawn: str | None
    left_out: list[LeftOut]


def leave_out(files: Sequence[str], reason: str) -> list[LeftOut]:
    return [LeftOut('file', file, reason) for file in files]


def usable_images(files: Sequence[str], drawn: str | None) -> tuple[list[str], list[LeftOut]]:
    """The images among `files` that a data set with the argument `drawn` reads, and the others."""
    images, left_out = with_suffix(files), unreadable_images(files)
    if drawn is not None:
        return images, left_out
    later = [image for image in images if not image.lower().endswith(FIRST_SUFFIXES)]
    reason = 'a config with no `drawn` does not read its format; write the config again with `new`'
    return with_suffix(images, FIRST_SUFFIXES), left_out + leave_out(later, reason)


def folder_split(path: str) -> str | None:
    return split_in(path.rpartition('/')[0])


def split_images(
    root: Path,
    labels: Mapping[str, str],
    given: Mapping[str, str | None],
    left_out: Sequence[LeftOut],
    seed: int,
    drawn: str | None,
    by_class: bool = False,
) -> LabelledImages:
    """Follow the split that is `given` for each image in `labels`, or else draw one.

    Args:
        by_class: Whether the labels are classes, so that a draw takes a fifth of each.
    """
    source = val_split(given[image] for image in labels)
    splits: dict[str, dict[str, str]] = {'train': {}, 'val': {}}
    if source:
        for image, label in labels.items():
            split = 'val' if given[image] == source else given[image] or 'train'
            splits.setdefault(split, {})[image] = label
        return LabelledImages(splits, source, drawn, list(left_out))
    draw = draw_split(root, list(labels), seed, drawn, list(labels.values()) if by_class else None)
    dropped = {entry.name for entry in draw.left_out}
    for image, label in labels.items():
        if image not in dropped:
            splits['val' if image in draw.val else 'train'][image] = label
    return LabelledImages(splits, None, draw.record, [*left_out, *draw.left_out])


def refuse_many_left_out(root: Path, found: LabelledImages) -> None:
    """Raise if so many files are left out that the folder was probably misread."""
    used = {image for split in ('train', 'val', 'test') for image in found.splits.get(split, ())}
    by_reason: dict[str, list[str]] = {}
    for _, name, reason in found.left_out:
        if reason not in _EXPECTED and name not in used:
            by_reason.setdefault(reason, []).append(name)
    lost = sum(map(len, by_reason.values()))
    if lost > _MOST_LEFT_OUT * (lost + len(used)):
        lines = ''.join(f'\n  {some(names)}: {reason}' for reason, names in by_reason.items())
        raise UserError(
            f'Many files in {root} would be left out: {lost:,}, against {len(used):,} images that '
            f'are used.{lines}\nCorrect this, or pass `--skip-unlabelled` to go on without them.'
        )
