"""Images that have one label each, a mask or a class: their splits, and the files left out."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rdnet_mm.data.files import FIRST_SUFFIXES, LeftOut, leave_out, unreadable_images, with_suffix
from rdnet_mm.data.splits import assign_splits
from rdnet_mm.errors import UserError, some

#: The reasons for leaving a file out that are no sign of a mistake, however many files have them.
UNLABELLED_TEST = 'it is a test image with no label'
UNLABELLED_UNLISTED = 'it has no label, and no split lists it'
NOT_A_CLASS_MASK = 'it is neither an image nor a class mask'
UNSELECTED = 'its class is not among those selected'
_EXPECTED = UNLABELLED_TEST, UNLABELLED_UNLISTED, NOT_A_CLASS_MASK, UNSELECTED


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


def usable_images(files: Sequence[str], drawn: str | None) -> tuple[list[str], list[LeftOut]]:
    """The images among `files` that a data set with the argument `drawn` reads, and the others."""
    images, left_out = with_suffix(files), unreadable_images(files)
    if drawn is not None:
        return images, left_out
    later = [image for image in images if not image.lower().endswith(FIRST_SUFFIXES)]
    reason = 'a config with no `drawn` does not read its format; write the config again with `new`'
    return with_suffix(images, FIRST_SUFFIXES), left_out + leave_out(later, reason)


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
    found = assign_splits(root, list(labels), given, seed, drawn, labels if by_class else None)
    splits = {split: {i: labels[i] for i in images} for split, images in found.images.items()}
    return LabelledImages(splits, found.source, found.drawn, [*left_out, *found.left_out])


def refuse_many_left_out(root: Path, found: LabelledImages) -> None:
    used = {image for split in ('train', 'val', 'test') for image in found.splits.get(split, ())}
    if problem := many_left_out(root, found.left_out, used):
        raise UserError(problem)


def many_left_out(
    root: Path, left_out: Iterable[LeftOut], used: Collection[str], share: float = 0.25
) -> str | None:
    """A message, if over this share of the files is left out: the folder was probably misread."""
    by_reason: dict[str, list[str]] = {}
    for _, name, reason in left_out:
        if reason not in _EXPECTED and name not in used:
            by_reason.setdefault(reason, []).append(name)
    lost = sum(map(len, by_reason.values()))
    if lost <= share * (lost + len(used)):
        return None
    lines = ''.join(f'\n  {some(names)}: {reason}' for reason, names in by_reason.items())
    return (
        f'Many files in {root} would be left out: {lost:,}, against {len(used):,} images that are '
        f'used.{lines}\nCorrect this, or give `new` `--skip-unlabelled` to go on without them.'
    )
