"""mmdet's R-CNNs with the same parameters and results, and fewer copies between their parts."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.models.detectors import CascadeRCNN, FasterRCNN, MaskRCNN, TwoStageDetector
from mmdet.models.roi_heads import BaseRoIExtractor
from mmdet.registry import MODELS
from mmengine.structures import InstanceData
from torch import Tensor

from rdnet_mm.models import det_preprocessor, mask_head  # noqa: F401  (this registers them)
from rdnet_mm.models.fpn import FastFPN
from rdnet_mm.models.roi_extractor import Float32RoIExtractor
from rdnet_mm.models.roi_heads import BatchedCascadeRoIHead, BatchedStandardRoIHead
from rdnet_mm.models.rpn_head import SparseRPNHead
from rdnet_mm.ops.dispatch import fast_mode


class _FusedTwoStage(TwoStageDetector):
    def extract_feat(self, batch_inputs: Tensor) -> tuple[Tensor, ...]:
        """On a GPU the maps stay channels-last, if all the heads are known to support that."""
        if batch_inputs.is_cuda and self._has_sparse_rpn() and self._takes_any_layout():
            return self.neck(self.backbone(batch_inputs), channels_last=True)
        return super().extract_feat(batch_inputs)

    def loss(self, batch_inputs: Tensor, batch_data_samples: Sequence[Any]) -> dict[str, Any]:
        """As in mmdet, but without deep-copying every mask just to zero the RPN's labels."""
        if not self._has_sparse_rpn():
            return super().loss(batch_inputs, batch_data_samples)
        x = self.extract_feat(batch_inputs)
        losses, proposals = self.rpn_head.loss_and_predict(
            x,
            list(map(_without_classes, batch_data_samples)),
            proposal_cfg=self.train_cfg.get('rpn_proposal', self.test_cfg.rpn),
        )
        return {**losses, **self.roi_head.loss(x, proposals, batch_data_samples)}

    def _has_sparse_rpn(self) -> bool:
        return fast_mode() != 'never' and self.with_rpn and type(self.rpn_head) is SparseRPNHead

    def _takes_any_layout(self) -> bool:
        parts = self.roi_head.modules()
        return (
            type(getattr(self, 'neck', None)) is FastFPN
            and type(self.roi_head) in (BatchedStandardRoIHead, BatchedCascadeRoIHead)
            and {type(p) for p in parts if isinstance(p, BaseRoIExtractor)} == {Float32RoIExtractor}
        )


def _without_classes(data_sample: Any) -> Any:
    sample, objects = data_sample.new(), data_sample.gt_instances
    zeros = torch.zeros_like(objects.labels)
    sample.gt_instances = InstanceData(bboxes=objects.bboxes, labels=zeros)
    return sample


@MODELS.register_module()
class FusedFasterRCNN(_FusedTwoStage, FasterRCNN):
    """`FasterRCNN`, with fewer copies between its parts."""


@MODELS.register_module()
class FusedMaskRCNN(_FusedTwoStage, MaskRCNN):
    """`MaskRCNN`, with fewer copies between its parts."""


@MODELS.register_module()
class FusedCascadeRCNN(_FusedTwoStage, CascadeRCNN):
    """`CascadeRCNN`, with fewer copies between its parts."""
