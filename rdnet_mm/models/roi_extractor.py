"""RoI features that are right under mixed precision and in any memory layout."""

from collections.abc import Sequence

from mmdet.models.roi_heads import SingleRoIExtractor
from mmdet.registry import MODELS
from torch import Tensor

from rdnet_mm.ops.dispatch import no_autocast, widen


@MODELS.register_module()
class Float32RoIExtractor(SingleRoIExtractor):
    """`SingleRoIExtractor`, which would round boxes to the features' dtype: 1301 to 1304."""

    def forward(
        self, feats: Sequence[Tensor], rois: Tensor, roi_scale_factor: float | None = None
    ) -> Tensor:
        with no_autocast(rois):
            return super().forward([widen(x).contiguous() for x in feats], rois, roi_scale_factor)
