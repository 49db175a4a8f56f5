"""Cityscapes as it is shipped: several files for each image, and 34 ids of which 19 are scored."""

import re
from collections.abc import Sequence
from pathlib import Path

from rdnet_mm.data.formats.masks import IGNORE, Value, summarise

#: The label id of each class, in the order of the train ids.
_LABEL_IDS = {
    **{'road': 7, 'sidewalk': 8, 'building': 11, 'wall': 12, 'fence': 13, 'pole': 17},
    **{'traffic light': 19, 'traffic sign': 20, 'vegetation': 21, 'terrain': 22, 'sky': 23},
    **{'person': 24, 'rider': 25, 'car': 26, 'truck': 27, 'bus': 28, 'train': 31},
    **{'motorcycle': 32, 'bicycle': 33},
}
_LABEL_ID_SUFFIX, _TRAIN_ID_SUFFIX = '_gtfine_labelids.png', '_gtfine_labeltrainids.png'
_OTHER_FILE = re.compile(
    r'_(gtfine_(color|instance\w*|panoptic)|gtcoarse_\w+|disparity|rightimg8bit)\.png$'
)


def other_files(images: Sequence[str]) -> set[str]:
    """The files that are neither a photo nor its class mask.

    The label ids are preferred to the train ids, which a script derives from them.
    """
    names = {image: name for image in images if '_' in (name := image.lower())}
    has_label_ids = any(name.endswith(_LABEL_ID_SUFFIX) for name in names.values())
    if not has_label_ids and not any(name.endswith(_TRAIN_ID_SUFFIX) for name in names.values()):
        return set()
    return {
        image
        for image, name in names.items()
        if _OTHER_FILE.search(name) or (has_label_ids and name.endswith(_TRAIN_ID_SUFFIX))
    }


def class_values(root: Path, mask: str) -> tuple[dict[str, Value], list[Value]] | None:
    """The value of each class and the void values, if `mask` is named as one of Cityscapes'."""
    if (root / 'label_colors.txt').exists():  # CVAT exports any classes in this layout
        return None
    if mask.lower().endswith(_LABEL_ID_SUFFIX):
        return {**_LABEL_IDS}, [value for value in range(34) if value not in _LABEL_IDS.values()]
    if mask.lower().endswith(_TRAIN_ID_SUFFIX):
        return {name: value for value, name in enumerate(_LABEL_IDS)}, [IGNORE]
    return None


def are_void(root: Path, masks: Sequence[str]) -> bool:
    """Whether a split's masks are Cityscapes' and mark no class, as those of its test split."""
    if not masks or not (known := class_values(root, masks[0])):
        return False
    sample = summarise([root / mask for mask in masks[:: len(masks) // 4 + 1]])
    return all(number in known[1] for summary in sample for number, _, _ in summary.entries)
