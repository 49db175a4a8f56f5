"""A user's images and masks as an mmseg data set, its transforms, and parts that score it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmcv.transforms import BaseTransform
from mmcv.transforms.utils import cache_randomness
from mmengine.evaluator import BaseMetric
from mmengine.model import BaseTTAModel
from mmengine.structures import PixelData
from mmseg.datasets import BaseSegDataset, RandomCrop
from mmseg.registry import DATASETS, METRICS, MODELS, TRANSFORMS

from rdnet_mm.analysis.pictures import palette
from rdnet_mm.compat import class_weight
from rdnet_mm.data.files import choose_splits, size_mismatch
from rdnet_mm.data.mask_pairs import split_pairs
from rdnet_mm.data.masks import IGNORE, Value, read_labels
from rdnet_mm.errors import UserError

class_weight.mend()


@DATASETS.register_module()
class MaskFolderDataset(BaseSegDataset):
    """The images under `data_root` that have masks. `LoadMask` reads the labels.

    Args:
        split: 'train', 'val', 'test' or 'all'. Where the folder has no splits, `seed` draws two.
        mask_values: For each class, the number or '#rrggbb' colour that marks it.
        ignored_values: Those that mean "unlabelled". Any other value is an error.
    """

    def __init__(
        self,
        split: str,
        metainfo: Mapping[str, Any],
        mask_values: Sequence[Value],
        ignored_values: Sequence[Value] = (),
        seed: int = 0,
        skip_unlabelled: bool = False,
        **options: Any,
    ) -> None:
        if len(mask_values) != len(metainfo['classes']):
            raise UserError('The data set needs one of `mask_values` for each of its `classes`.')
        self.split, self.seed, self.skip_unlabelled = split, seed, skip_unlabelled
        self.values = {'mask_values': list(mask_values), 'ignored_values': list(ignored_values)}
        colours = {'palette': palette(len(mask_values)).tolist()}
        super().__init__(metainfo={**colours, **metainfo}, **options)

    def load_data_list(self) -> list[dict[str, Any]]:
        root = Path(self.data_root)
        splits, source = split_pairs(root, self.seed, self.skip_unlabelled)
        chosen, self.origin = choose_splits(self.split, splits, source, root)
        return [
            {'img_path': str(root / image), 'seg_map_path': str(root / mask)}
            for split in chosen
            for image, mask in splits[split]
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


@METRICS.register_module()
class SegLossMetric(BaseMetric):
    """The mean cross-entropy of the labelled pixels, from the logits that were predicted."""

    def __init__(self, ignore_index: int = IGNORE, **options: Any) -> None:
        super().__init__(**options)
        self.ignore_index = ignore_index

    def process(self, data_batch: Any, data_samples: Sequence[Mapping[str, Any]]) -> None:
        classes = len(self.dataset_meta['classes'])
        for sample in data_samples:
            labels = sample['gt_sem_seg']['data']
            known = labels != self.ignore_index
            if (highest := int((labels * known).max())) >= classes:  # the IoU would pass over it
                raise UserError(
                    f'The mask of {sample.get("img_path")} has the label {highest}, past the '
                    f'{classes} classes. `rdnet-mm check CONFIG` lists every such mask.'
                )
            loss = sample.get('summed_loss')  # our segmentor takes it, and keeps no logits
            if loss is None and 'seg_logits' in sample:
                loss = self._summed_loss(sample['seg_logits']['data'], labels)
            self.results.append(None if loss is None else (float(loss), int(known.sum())))

    def _summed_loss(self, logits: Any, labels: Any) -> Any:
        if len(logits) == 1:  # mmseg has already taken this head's sigmoid
            known = labels != self.ignore_index
            return F.binary_cross_entropy(logits[known], labels[known].to(logits), reduction='sum')
        return F.cross_entropy(
            logits[None], labels, ignore_index=self.ignore_index, reduction='sum'
        )

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        if None in results:
            return {}
        losses, pixels = zip(*results, strict=True)
        return {'loss': round(sum(losses) / max(sum(pixels), 1), 5)}


@MODELS.register_module()
class AveragedSegTTA(BaseTTAModel):
    """`SegTTAModel` without its second sigmoid of one channel, or its flipped truth."""

    def merge_preds(self, data_samples_list: Sequence[Sequence[Any]]) -> list[Any]:
        return list(map(self._merge, data_samples_list))

    def _merge(self, variants: Sequence[Any]) -> Any:
        maps = (variant.seg_logits.data.float() for variant in variants)
        if self.module.out_channels == 1:  # these are probabilities already
            scores: Any = sum(maps) / len(variants)
            labels = (scores > self.module.decode_head.threshold).long()
        else:
            scores = sum(logits.softmax(dim=0) for logits in maps) / len(variants)
            labels = scores.argmax(dim=0, keepdim=True)
            scores = scores.clamp_(min=torch.finfo(scores.dtype).tiny).log_()
        sample = next((variant for variant in variants if not variant.get('flip')), variants[0])
        sample.set_data(
            {'pred_sem_seg': PixelData(data=labels), 'seg_logits': PixelData(data=scores)}
        )
        sample.pop('summed_loss', None)  # that of one variant
        return sample
