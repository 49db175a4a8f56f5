"""mmseg's EncoderDecoder with the same parameters and predictions, for less time and memory."""

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.structures import PixelData
from mmseg.models.segmentors import EncoderDecoder
from mmseg.registry import MODELS
from torch import Tensor

from rdnet_mm.data.tiles import Tiles, Window, average_logits
from rdnet_mm.ops.upsample_argmax import UNSCORED, upsample_argmax


@MODELS.register_module()
class FusedEncoderDecoder(EncoderDecoder):
    """Predicts labels without storing full-size logits (14 GB for 4000×6000 and 150 classes).

    A sample gets `seg_logits` only with `test_cfg.keep_logits=True`, or if it is one of several
    test-time augmentations, which are merged by their logits.
    """

    def slide_inference(self, inputs: Tensor, batch_img_metas: list[dict[str, Any]]) -> Tensor:
        # One window at a time, as in stock: a batch of them would multiply the peak memory.
        def logits_of(window: Window) -> Tensor:
            crops = inputs[:, :, window[0], window[1]]
            metas = [{**meta, 'img_shape': crops.shape[2:]} for meta in batch_img_metas]
            return self.encode_decode(crops, metas).permute(2, 3, 0, 1).flatten(2)

        n, _, height, width = inputs.shape
        tiles, depth = Tiles.read(self.test_cfg), n * self.out_channels
        pieces = average_logits(tiles, (height, width), depth, logits_of, inputs.new_zeros)
        total = inputs.new_empty(height, width, depth)
        for window, logits in pieces:
            total[window] = logits
        return total.unflatten(2, (n, -1)).permute(2, 3, 0, 1)

    def keeps_logits(self, data_samples: Any) -> bool:
        augmented = any('flip' in sample.metainfo_keys() for sample in data_samples or ())
        needed = not data_samples or augmented or self.out_channels == 1
        return needed or bool(self.test_cfg.get('keep_logits'))

    def scored_truth(self, sample: Any, device: torch.device) -> Tensor | None:
        """The sample's (H, W) labels for the validation loss, if it has any at its own size."""
        if 'gt_sem_seg' not in sample or sample.gt_sem_seg.shape != tuple(sample.ori_shape):
            return None
        truth = sample.gt_sem_seg.data[0].to(device)
        unknown = (truth == self.decode_head.ignore_index) | (truth >= self.out_channels)
        return truth.masked_fill(unknown, UNSCORED)

    def postprocess_result(self, seg_logits: Tensor, data_samples: Any = None) -> Sequence[Any]:
        if self.keeps_logits(data_samples):
            return super().postprocess_result(seg_logits, data_samples)
        for logits, sample in zip(seg_logits.detach(), data_samples, strict=True):
            size, truth = tuple(sample.ori_shape), self.scored_truth(sample, logits.device)
            labels, loss = upsample_argmax(
                unpadded(logits, sample), size, self.align_corners, truth
            )
            sample.pred_sem_seg = PixelData(data=labels[None])
            if truth is not None:
                sample.summed_loss = loss
        return data_samples


def unpadded(logits: Tensor, sample: Any) -> Tensor:
    """(..., h, w) logits without the padding that the data preprocessor added."""
    left, right, top, bottom = sample.get('img_padding_size', sample.get('padding_size', [0] * 4))
    return logits[..., top : logits.shape[-2] - bottom, left : logits.shape[-1] - right]
