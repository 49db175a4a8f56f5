"""mmseg's EncoderDecoder with the same parameters and predictions, for less time and memory."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
from mmengine.structures import PixelData
from mmseg.models.segmentors import EncoderDecoder
from mmseg.registry import MODELS
from torch import Tensor

from rdnet_mm.ops.upsample_argmax import UNSCORED, upsample_argmax


@MODELS.register_module()
class FusedEncoderDecoder(EncoderDecoder):
    """Predicts labels without storing full-size logits (14 GB for 4000×6000 and 150 classes).

    A sample gets `seg_logits` only with `test_cfg.keep_logits=True`, or if it is one of several
    test-time augmentations, which are merged by their logits.
    """

    def slide_inference(self, inputs: Tensor, batch_img_metas: list[dict[str, Any]]) -> Tensor:
        n, _, *size = inputs.shape
        shape = torch.Size(map(min, size, self.test_cfg.crop_size))
        metas = [{**meta, 'img_shape': shape} for meta in batch_img_metas]
        total = inputs.new_zeros(n, *size, self.out_channels).permute(0, 3, 1, 2)
        visits = inputs.new_zeros(size)
        windows = product(*map(_spans, size, self.test_cfg.crop_size, self.test_cfg.stride))
        # One window at a time, as in stock: a batch of them would multiply the peak memory.
        for rows, columns in windows:
            total[:, :, rows, columns].add_(self.encode_decode(inputs[:, :, rows, columns], metas))
            visits[rows, columns].add_(1)
        return total.div_(visits)

    def postprocess_result(self, seg_logits: Tensor, data_samples: Any = None) -> Sequence[Any]:
        augmented = any('flip' in sample.metainfo_keys() for sample in data_samples or ())
        needs_logits = not data_samples or augmented or self.out_channels == 1
        if needs_logits or self.test_cfg.get('keep_logits'):
            return super().postprocess_result(seg_logits, data_samples)
        for logits, sample in zip(seg_logits.detach(), data_samples, strict=True):
            meta = sample.metainfo
            padding = meta.get('img_padding_size', meta.get('padding_size', [0] * 4))
            left, right, top, bottom = padding
            logits = logits[:, top : logits.shape[1] - bottom, left : logits.shape[2] - right]
            size, truth = tuple(meta['ori_shape']), None
            if 'gt_sem_seg' in sample and sample.gt_sem_seg.shape == size:
                truth = sample.gt_sem_seg.data[0].to(logits.device)
                unknown = (truth == self.decode_head.ignore_index) | (truth >= len(logits))
                truth = truth.masked_fill(unknown, UNSCORED)
            labels, loss = upsample_argmax(logits, size, self.align_corners, truth)
            sample.pred_sem_seg = PixelData(data=labels[None])
            if truth is not None:
                sample.summed_loss = loss
        return data_samples


def _spans(length: int, crop: int, stride: int) -> list[slice]:
    """Windows along one axis. The last one moves back to end at the edge."""
    last = max(length - crop, 0)
    return [slice(start, start + crop) for start in (*range(0, last, stride), last)]
