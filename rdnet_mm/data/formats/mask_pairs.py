"""Segmentation data: find the mask files, and pair each with its image."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from rdnet_mm.data.files import IMAGE_SUFFIXES, base_name, list_files, read_lines
from rdnet_mm.data.splits import held_out, split_in, val_split
from rdnet_mm.errors import UserError, some

_MASK_FOLDER = re.compile(
    r'mask|label(?!me|l?ed)|annot|segmentationclass|ground.?truth|'
    r'(?<![a-z])(gt(fine|s)?|anns?|segs?|segmentations?|targets?)(?![a-z])'
)
_MASK_WORDS = 'mask|label|gt|seg|segmentation|annotation|gtfine_labelids'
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


def _folder(path: str) -> str:
    return path.rpartition('/')[0]


def _stem(path: str) -> str:
    return base_name(path).rpartition('.')[0].lower()


def pair_masks(root: Path) -> tuple[list[Pair], list[str], list[str]]:
    """Match each image to the mask of the same name, ignoring affixes such as `_mask`.

    Returns:
        The pairs, the images with no mask (outside a test split), and the masks with no image.
    """
    images, masks = [], defaultdict(list)
    for path in list_files(root):
        folder = _folder(path).lower()
        if _NEITHER.search(folder):
            continue
        if _MASK_FOLDER.search(folder) or _MASK_AFFIX.search(_stem(path)):
            masks[_key(path)].append(path)
        else:
            images.append(path)

    owners: dict[str, str] = {}
    unlabelled = []
    for image in images:
        mask = _closest(image, masks.get(_key(image), []))
        if split_in(_folder(image)) == 'test' and (mask is None or mask in owners):
            continue  # test images often come without labels
        if mask is None:
            unlabelled.append(image)
        elif owners.setdefault(mask, image) != image:
            raise UserError(f'In {root}, {mask} may be the mask of {owners[mask]} or of {image}.')
    orphans = [mask for group in masks.values() for mask in group if mask not in owners]
    return [Pair(image, mask) for mask, image in owners.items()], unlabelled, orphans


def _key(path: str) -> str:
    return _AFFIX.sub('', _stem(path))


def _closest(image: str, candidates: list[str]) -> str | None:
    """Of masks with one name, the one in the image's split that shares most of its folders."""
    split, folders = split_in(_folder(image)), set(image.split('/')[:-1])
    ranked = []
    for mask in candidates:
        mask_split, shared = split_in(_folder(mask)), folders.intersection(mask.split('/')[:-1])
        if split is None or mask_split in (split, None):
            ranked.append((mask_split == split, len(shared), mask))
    ranked.sort(reverse=True)
    if len(ranked) > 1 and ranked[0][:2] == ranked[1][:2]:
        raise UserError(f'{image} has two masks, {ranked[1][2]} and {ranked[0][2]}. Remove one.')
    return ranked[0][2] if ranked else None


def split_pairs(
    root: Path, seed: int = 0, skip_unlabelled: bool = False
) -> tuple[dict[str, list[Pair]], str | None]:
    """The pairs by split, and the split that 'val' came from (None if it was held out).

    The result always has 'train' and 'val'. It has 'test' if that is not used for validation.
    Splits come from folders' names, or from `train.txt`, `val.txt` and `test.txt` as in PASCAL VOC.
    """
    pairs, unlabelled, _ = pair_masks(root)
    listed = _listed_splits(root)
    if listed:
        pairs = [pair for pair in pairs if _stem(pair.image) in listed]
        unlabelled = [image for image in unlabelled if listed.get(_stem(image)) in ('train', 'val')]
    if not pairs:
        raise UserError(
            f'No image in {root} has a mask. Masks go in a folder such as masks/, labels/ or '
            "annotations/ under their image's name, or beside it as NAME_mask.png."
        )
    if unlabelled and not skip_unlabelled:
        raise UserError(
            f'In {root}, there is no mask for {some(unlabelled)}. Add the masks, or give `new` '
            '`--skip-unlabelled` to leave such images out.'
        )
    splits = [listed.get(_stem(image)) or split_in(_folder(image)) for image, _ in pairs]
    source = val_split(splits)
    if source is None:
        drawn = held_out((pair.image for pair in pairs), seed)
        splits = ['val' if pair.image in drawn else 'train' for pair in pairs]
    by_split = list(zip(pairs, splits, strict=True))
    found = {
        'train': [pair for pair, split in by_split if split in ('train', None)],
        'val': [pair for pair, split in by_split if split == (source or 'val')],
    }
    if source == 'val' and 'test' in splits:
        found['test'] = [pair for pair, split in by_split if split == 'test']
    return found, source


def _listed_splits(root: Path) -> dict[str, str]:
    for folder in root / 'ImageSets/Segmentation', root:
        # The last list that names an image wins, so a training image is never in the test split.
        lists = {split: folder / f'{split}.txt' for split in ('test', 'train', 'val')}
        lists = {split: file for split, file in lists.items() if file.is_file()}
        if {'train', 'val'} <= lists.keys():
            return {
                _stem(line if line.lower().endswith(IMAGE_SUFFIXES) else f'{line}.'): split
                for split, file in lists.items()
                for line in read_lines(file)
            }
    return {}
