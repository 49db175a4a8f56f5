"""Predict with the exported graph of a classifier."""

from collections.abc import Mapping
from typing import Any

from mmengine.model import BaseModel
from mmpretrain.models import ClsDataPreprocessor, MultiLabelClsHead
from torch import Tensor

from rdnet_mm.tasks.exported import Run


def postprocessing(model: Any) -> dict[str, Any]:
    multi_label = isinstance(getattr(model, 'head', None), MultiLabelClsHead)
    return {'activation': 'sigmoid' if multi_label else 'softmax'}


class Exported(BaseModel):
    pack: Mapping[str, str] = {'type': 'PackInputs'}
    test_cfg = None

    def __init__(self, run: Run, before: Mapping[str, Any], after: Mapping[str, Any]) -> None:
        padding = before['pad_to_multiple_of'], before.get('pad_value', 0)
        super().__init__(
            ClsDataPreprocessor(before['mean'], before['std'], *padding, to_rgb=before['swaps'])
        )
        self.run, self.multi_label = run, after.get('activation') == 'sigmoid'

    def forward(self, inputs: Tensor, data_samples: list[Any], mode: str) -> list[Any]:
        (logits,) = self.run(inputs)
        scores = logits.sigmoid() if self.multi_label else logits.softmax(dim=1)
        return [
            sample.set_pred_score(row) for sample, row in zip(data_samples, scores, strict=True)
        ]
