"""A user's images and masks as an mmseg data set, and its transforms."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmcv.transforms import BaseTransform
from mmcv.transforms.utils import cache_randomness
from mmseg.datasets import BaseSegDataset, RandomCrop
from mmseg.registry import DATASETS, TRANSFORMS

from rdnet_mm.compat import class_weight
from rdnet_mm.data.files import ANY_SUFFIX, list_files
from rdnet_mm.data.formats.mask_pairs import split_pairs
from rdnet_mm.data.formats.masks import Value, read_labels
from rdnet_mm.data.images import size_mismatch
from rdnet_mm.data.splits import choose_splits
from rdnet_mm.drawing.pictures import palette
from rdnet_mm.errors import UserError

class_weight.patch()


@DATASETS.register_module()
class MaskFolderDataset(BaseSegDataset):
    """The images under `data_root` that have masks. `LoadMask` reads the labels.

    Args:
        split: 'train', 'val', 'test' or 'all'. Where the folder has no splits, `seed` draws two.
        mask_values: For each class, the number or '#rrggbb' colour that marks it.
        ignored_values: Those that mean "unlabelled". Any other value is an error.
        drawn: The record of the drawn split, which `new` writes.
    """

    def __init__(
        self,
        split: str,
        metainfo: Mapping[str, Any],
        mask_values: Sequence[Value],
        ignored_values: Sequence[Value] = (),
        seed: int = 0,
        skip_unlabelled: bool = False,
        drawn: str | None = None,
        **options: Any,
    ) -> None:
        if len(mask_values) != len(metainfo['classes']):
            raise UserError('The data set needs one of `mask_values` for each of its `classes`.')
        self.split, self.seed, self.drawn = split, seed, drawn
        self.skip_unlabelled = skip_unlabelled
        self.values = {'mask_values': list(mask_values), 'ignored_values': list(ignored_values)}
        colours = {'palette': palette(len(mask_values)).tolist()}
        super().__init__(metainfo={**colours, **metainfo}, **options)

    def load_data_list(self) -> list[dict[str, Any]]:
        root = Path(self.data_root)
        files = list_files(root, ANY_SUFFIX)
        found = split_pairs(root, files, self.seed, self.drawn, self.skip_unlabelled)
        chosen, self.origin = choose_splits(self.split, found.splits, found.source, root)
        self.left_out = found.left_out
        return [
            {'img_path': str(root / image), 'seg_map_path': str(root / mask)}
            for split in chosen
            for image, mask in found.splits[split].items()
        ]

    def get_data_info(self, index: int) -> dict[str, Any]:
        return {**super().get_data_info(index), **self.values, 'seg_fields': []}


@TRANSFORMS.register_module()
class LoadMask(BaseTransform):
    """mmseg's `LoadAnnotations` for a `MaskFolderDataset`."""

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        if 'seg_map_path' not in results:  # mmseg's inferencers drop only their own loader
            return results
        path, size = results['seg_map_path'], results['ori_shape']
        labels = read_labels(Path(path), results['mask_values'], results['ignored_values'])
        if labels.shape != tuple(size):
            raise UserError(size_mismatch(results['img_path'], size, path, labels.shape))
        if changes := results.get('label_map'):
            labels = np.array([changes.get(label, label) for label in range(256)], 'u1')[labels]
        results['gt_seg_map'] = labels
        results['seg_fields'].append('gt_seg_map')
        return results


@TRANSFORMS.register_module()
class FastRandomCrop(RandomCrop):
    """Draws the crops that `RandomCrop` does, which sorts each one's pixels to count its labels."""

    @cache_randomness
    def crop_bbox(self, results: dict[str, Any]) -> tuple[int, ...]:
        for _ in range(10 if self.cat_max_ratio < 1 else 0):
            box = self._draw(results['img'].shape)
            counts = np.bincount(self.crop(results['gt_seg_map'], box).ravel())
            counts[self.ignore_index : self.ignore_index + 1] = 0
            if counts.any() and counts.max() / counts.sum() < self.cat_max_ratio:
                return box
        return self._draw(results['img'].shape)

    def _draw(self, shape: Sequence[int]) -> tuple[int, ...]:
        height, width = self.crop_size
        top = np.random.randint(max(shape[0] - height, 0) + 1)
        left = np.random.randint(max(shape[1] - width, 0) + 1)
        return top, top + height, left, left + width
