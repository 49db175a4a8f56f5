"""RoI features that are right under mixed precision and in any memory layout."""

from collections.abc import Sequence

from mmcv.ops import RoIAlign
from mmdet.models.roi_heads import SingleRoIExtractor
from mmdet.registry import MODELS
from torch import Tensor

from rdnet_mm.nn.layers import is_plain
from rdnet_mm.ops.detection.roi_align import pyramid_roi_align
from rdnet_mm.ops.dispatch import is_tracing, no_autocast, upcast


@MODELS.register_module()
class Float32RoIExtractor(SingleRoIExtractor):
    """`SingleRoIExtractor`, which would round boxes to the features' dtype: 1301 to 1304.

    It interpolates in float32, and gives contiguous features in the dtype of the maps.
    """

    def forward(
        self, feats: Sequence[Tensor], rois: Tensor, roi_scale_factor: float | None = None
    ) -> Tensor:
        layers, rois = self.roi_layers[: len(feats)], upcast(rois)
        if is_tracing() or roi_scale_factor is not None or not all(map(_is_plain_align, layers)):
            with no_autocast(rois):
                maps = [upcast(x).contiguous() for x in feats]
                return super().forward(maps, rois, roi_scale_factor).to(feats[0].dtype)
        levels = self.map_roi_levels(rois, len(feats))
        scales, first = [layer.spatial_scale for layer in layers], layers[0]
        return pyramid_roi_align(
            list(feats), rois, levels, scales, first.output_size, first.sampling_ratio
        )


def _is_plain_align(layer: RoIAlign) -> bool:
    return is_plain(layer, RoIAlign) and layer.aligned and layer.pool_mode == 'avg'
