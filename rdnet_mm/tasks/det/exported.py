"""Predict with the exported graph of a detector."""

from collections.abc import Mapping
from typing import Any

from mmengine.model import BaseModel, ImgDataPreprocessor
from torch import Tensor

from rdnet_mm.data.labels import Labels
from rdnet_mm.data.run_lengths import Mask, Masks
from rdnet_mm.tasks.det.inference import instances_of
from rdnet_mm.tasks.exported import Run


def postprocessing(model: Any) -> dict[str, Any]:
    settings = getattr(getattr(model, 'roi_head', None), 'test_cfg', None) or {}
    return {'mask_threshold': settings.get('mask_thr_binary')}


class Exported(BaseModel):
    pack: Mapping[str, str] = {'type': 'PackDetInputs'}

    def __init__(self, run: Run, before: Mapping[str, Any], after: Mapping[str, Any]) -> None:
        # The graph does the padding.
        super().__init__(
            ImgDataPreprocessor(before['mean'], before['std'], bgr_to_rgb=before['swaps'])
        )
        self.run, self.threshold, window = run, after['mask_threshold'], before['window']
        self.test_cfg = {'tiles': window if window['mode'] == 'slide' else None}

    def forward(self, inputs: Tensor, data_samples: list[Any], mode: str) -> list[Any]:
        for image, sample in zip(inputs, data_samples, strict=True):
            boxes, scores, classes, *grids = self.run(image[None])
            boxes = boxes / boxes.new_tensor(sample.scale_factor).repeat(2)
            masks, shape = None, tuple(sample.ori_shape[:2])
            if grids:
                placed = zip(grids[0].numpy(), boxes.tolist(), strict=True)
                masks = Masks([Mask.pasted(*pair, shape, self.threshold) for pair in placed], shape)
            labels = Labels(None, classes.numpy(), boxes.numpy(), masks, scores.numpy())
            sample.pred_instances = instances_of(labels)
        return data_samples
