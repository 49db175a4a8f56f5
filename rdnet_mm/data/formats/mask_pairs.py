"""Segmentation data: find the mask files, and pair each with its image."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from rdnet_mm.data.files import folder_of, leave_out, stem_of, with_suffix, wrapper_of
from rdnet_mm.data.formats import cityscapes
from rdnet_mm.data.formats.labelled import (
    NOT_A_CLASS_MASK,
    UNLABELLED_TEST,
    UNLABELLED_UNLISTED,
    LabelledImages,
    split_images,
    usable_images,
)
from rdnet_mm.data.split_lists import find_lists, first_release_lists, read_lists
from rdnet_mm.data.splits import folder_split
from rdnet_mm.errors import UserError, some

_MASK_FOLDER = re.compile(
    r'mask|label(?!me|l?ed)|annot|segmentationclass|ground.?truth|'
    r'(?<![a-z])(gt(fine|s)?|anns?|segs?|segmentations?|targets?)(?![a-z])'
)
_MASK_WORDS = 'mask|label|gt|seg|segmentation|annotation|gtfine_label(?:train)?ids'
_MASK_AFFIX = re.compile(rf'[ ._-]({_MASK_WORDS})$|^(mask|label|gt)[ _-]')
_AFFIX = re.compile(
    rf'([ ._-]({_MASK_WORDS}|image|img|leftimg8bit|l))+$|^(mask|label|gt|image|img)[ _-]'
)
# Folders of labelme and PASCAL VOC that hold neither images nor class masks.
_NEITHER = re.compile(r'visuali[sz]ation|segmentationobject')


class Pair(NamedTuple):
    """Paths relative to the data set's root."""

    image: str
    mask: str


def pair_masks(root: Path, files: Sequence[str]) -> tuple[list[Pair], list[str], list[str]]:
    """Match each image to the mask of the same name, ignoring affixes such as `_mask`.

    Returns:
        The pairs, the images with no mask (outside a test split), and the masks with no image.
    """
    images, masks, _ = _sort_files(with_suffix(files))
    pairs = _match(root, images, masks)
    unlabelled = [image for image in images if image not in pairs and folder_split(image) != 'test']
    return list(map(Pair._make, pairs.items())), unlabelled, _without(masks, pairs.values())


def split_pairs(
    root: Path, files: Sequence[str], seed: int, drawn: str | None, skip_unlabelled: bool
) -> LabelledImages:
    """Each image's mask, by split. Splits come from lists such as `train.txt`, or from folders."""
    usable, left_out = usable_images(files, drawn)
    images, masks, others = _sort_files(usable)
    pairs = _match(root, images, masks)
    if not pairs:
        also = f' {left_out[0].name} is left out: {left_out[0].reason}.' if left_out else ''
        raise UserError(
            f'No image in {root} has a mask. Masks go in a folder such as masks/, labels/ or '
            f"annotations/ under their image's name, or beside it as NAME_mask.png.{also}"
        )
    left_out += leave_out(others, NOT_A_CLASS_MASK)
    left_out += leave_out(_without(masks, pairs.values()), 'it is a mask with no image')

    lists = first_release_lists(root) if drawn is None else find_lists(root, files, 'Segmentation')
    given = {image: folder_split(image) for image in images}
    if lists:
        listed = read_lists(root, lists, images)
        unused = set(images) - pairs.keys() - listed.splits.keys()
        left_out += [entry for entry in listed.left_out if entry.name not in unused]
        left_out += leave_out(sorted(unused), UNLABELLED_UNLISTED)
        given = {**listed.splits}
    pairs = {image: mask for image, mask in pairs.items() if image in given}

    train, test = ([pairs[i] for i in pairs if given[i] == split] for split in ('train', 'test'))
    if cityscapes.are_void(root, test) and not cityscapes.are_void(root, train):
        pairs = {image: mask for image, mask in pairs.items() if given[image] != 'test'}
        left_out += leave_out(test, NOT_A_CLASS_MASK)
    unlabelled = [image for image in given if image not in pairs and given[image] != 'test']
    if unlabelled and not skip_unlabelled:
        raise UserError(
            f'In {root}, there is no mask for {some(unlabelled)}. Add the masks, or give `new` '
            '`--skip-unlabelled` to leave such images out.'
        )
    left_out += leave_out(unlabelled, 'it has no mask')
    left_out += leave_out(_without(given, [*pairs, *unlabelled]), UNLABELLED_TEST)
    return split_images(root, pairs, given, left_out, seed, drawn)


def _without(paths: Iterable[str], others: Iterable[str]) -> list[str]:
    excluded = set(others)
    return [path for path in paths if path not in excluded]


def _sort_files(files: Sequence[str]) -> tuple[list[str], list[str], list[str]]:
    """The images, the masks, and the files that are neither."""
    images, masks, others = [], [], []
    of_cityscapes = cityscapes.other_files(files)
    start = len(wrapper_of(files))  # `Kvasir-SEG/` holds the images too
    for path in files:
        is_neither, is_mask = _folder_kind(folder_of(path[start:]))
        if is_neither or path in of_cityscapes:
            others.append(path)
        elif is_mask or _MASK_AFFIX.search(stem_of(path)):
            masks.append(path)
        else:
            images.append(path)
    return images, masks, others


@lru_cache(maxsize=2**12)
def _folder_kind(folder: str) -> tuple[bool, bool]:
    return bool(_NEITHER.search(folder.lower())), bool(_MASK_FOLDER.search(folder.lower()))


def _match(root: Path, images: Sequence[str], masks: Sequence[str]) -> dict[str, str]:
    """The mask of each image that has one, in the order of the images."""
    if not masks:
        return {}
    namesakes: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, paths in enumerate((images, masks)):
        for path in paths:
            namesakes[_AFFIX.sub('', stem_of(path))][side].append(path)
    pairs = {}
    for own_images, own_masks in namesakes.values():
        if len(own_images) == len(own_masks) == 1:
            splits = {folder_split(own_images[0]), folder_split(own_masks[0])}
            if len(splits - {None}) < 2:
                pairs[own_images[0]] = own_masks[0]
        elif own_images and own_masks:
            pairs.update(_match_namesakes(root, own_images, own_masks))
    return {image: pairs[image] for image in images if image in pairs}


def _match_namesakes(root: Path, images: Sequence[str], masks: Sequence[str]) -> dict[str, str]:
    """Among files of one name, pair those that are in the same split and share the most folders."""
    finder = _MaskFinder(masks)
    closest = {image: finder.closest(image) for image in images}
    # Test images come last among equals, since they often have no labels.
    rank = {image: (*closest[image][0], folder_split(image) != 'test') for image in images}
    owners: dict[str, str] = {}
    for image in sorted(images, key=rank.__getitem__, reverse=True):
        candidates = closest[image][1]
        if len(candidates) == 1:
            [mask] = candidates
            if (owner := owners.setdefault(mask, image)) != image and rank[owner] == rank[image]:
                raise UserError(f'In {root}, {mask} may be the mask of {owner} or of {image}.')
    for image, (_, candidates) in closest.items():
        # A case with no mask of its own is equally close to those of all the other cases.
        if len(candidates) > 1 and owners.keys().isdisjoint(candidates):
            first, second, *_ = sorted(candidates)
            raise UserError(f'{image} has two masks, {first} and {second}. Remove one.')
    return {image: mask for mask, image in owners.items()}


class _MaskFinder:
    """Indexes masks by their folders, so that `case/images/0.png` is not compared with each one."""

    def __init__(self, masks: Sequence[str]) -> None:
        self.by_split: dict[str | None, set[str]] = defaultdict(set)
        self.by_folder: dict[str, set[str]] = defaultdict(set)
        for mask in masks:
            self.by_split[folder_split(mask)].add(mask)
            for folder in mask.split('/')[:-1]:
                self.by_folder[folder].add(mask)
        self.masks = set(masks)
        self.narrowed = cache(self._narrow)

    def closest(self, image: str) -> tuple[tuple[bool, int], set[str]]:
        """Whether the closest masks are in the image's split, the folders shared, and the masks."""
        folders = self.by_folder.keys() & image.split('/')[:-1]
        return self.narrowed(folder_split(image), tuple(sorted(folders)))

    def _narrow(
        self, split: str | None, folders: Sequence[str]
    ) -> tuple[tuple[bool, int], set[str]]:
        in_split = bool(self.by_split[split])
        masks = self.by_split[split] or (self.by_split[None] if split else self.masks)
        shared = 0
        for holders in sorted((self.by_folder[folder] for folder in folders), key=len):
            if fewer := masks & holders:
                masks, shared = fewer, shared + 1
        return (in_split, shared), masks
