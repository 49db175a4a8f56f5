"""Predict with the exported graph of a segmentor."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from mmengine.config import ConfigDict
from mmseg.models import BaseSegmentor, SegDataPreProcessor
from torch import Tensor

from rdnet_mm.models.segmentor import FusedEncoderDecoder
from rdnet_mm.tasks.exported import Run


def postprocessing(model: Any) -> dict[str, Any]:
    threshold = getattr(model.decode_head, 'threshold', None) if model.out_channels == 1 else None
    return {'align_corners': model.align_corners, 'threshold': threshold}


class Exported(FusedEncoderDecoder):
    pack: Mapping[str, str] = {'type': 'PackSegInputs'}

    def __init__(self, run: Run, before: Mapping[str, Any], after: Mapping[str, Any]) -> None:
        size, step = before.get('pad_to_size'), before['pad_to_multiple_of']
        padding = {'size': size} if size else {'size_divisor': step} if step > 1 else None
        preprocessor = SegDataPreProcessor(
            before['mean'],
            before['std'],
            pad_val=before.get('pad_value', 0),
            bgr_to_rgb=before['swaps'],
            test_cfg=padding,
        )
        BaseSegmentor.__init__(self, preprocessor)  # `EncoderDecoder` would build the layers
        self.run, self.test_cfg = run, ConfigDict(before['window'] or {'mode': 'whole'})
        self.out_channels, self.align_corners = after['channels'], after.get('align_corners', False)
        self.decode_head = SimpleNamespace(threshold=after.get('threshold'))

    def encode_decode(self, inputs: Tensor, batch_img_metas: Any) -> Tensor:
        return self.run(inputs)[0]
