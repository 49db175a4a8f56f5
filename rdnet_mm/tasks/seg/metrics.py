"""What scores a segmentor: its loss, and the merging of test-time augmentations."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.evaluator import BaseMetric
from mmengine.model import BaseTTAModel
from mmengine.structures import PixelData
from mmseg.registry import METRICS, MODELS

from rdnet_mm.data.formats.masks import IGNORE
from rdnet_mm.errors import UserError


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
        sample.pred_sem_seg, sample.seg_logits = PixelData(data=labels), PixelData(data=scores)
        sample.pop('summed_loss', None)  # that of one variant
        return sample
