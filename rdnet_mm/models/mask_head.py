"""mmdet's FCNMaskHead with the same parameters and results, and cheaper predictions on a GPU."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from mmdet.models.roi_heads import FCNMaskHead
from mmdet.registry import MODELS
from torch import Tensor

from rdnet_mm.models.layers import FAST_CONV, Cfg
from rdnet_mm.ops.detection.paste import paste_masks
from rdnet_mm.ops.dispatch import fast_mode, is_tracing
from rdnet_mm.ops.transfer import upload


@MODELS.register_module()
class FastFCNMaskHead(FCNMaskHead):
    """On a GPU it pastes the masks into the image with no sync and no sampling grid."""

    def __init__(self, *args: Any, conv_cfg: Cfg | None = None, **options: Any) -> None:
        super().__init__(*args, conv_cfg=conv_cfg or FAST_CONV, **options)

    def _predict_by_feat_single(
        self,
        mask_preds: Tensor,
        bboxes: Tensor,
        labels: Tensor,
        img_meta: Mapping[str, Any],
        rcnn_test_cfg: Any,
        rescale: bool = False,
        activate_map: bool = False,
    ) -> Tensor:
        threshold = rcnn_test_cfg.mask_thr_binary
        # On a CPU mmdet fills each box alone, which is less work than the whole image.
        if bboxes.is_cpu or threshold < 0 or is_tracing() or fast_mode() == 'never':
            return super()._predict_by_feat_single(
                mask_preds, bboxes, labels, img_meta, rcnn_test_cfg, rescale, activate_map
            )
        height, width = img_meta['ori_shape'][:2]
        scale = np.array(img_meta['scale_factor'], dtype=np.float32)
        if rescale:  # in place: the caller's boxes are rescaled here, too
            bboxes /= upload(np.tile(scale, 2), bboxes.device, bboxes.dtype)
        else:
            height, width = round(height * scale[1].item()), round(width * scale[0].item())
        channels = 0 if self.class_agnostic else labels
        masks = mask_preds[torch.arange(len(labels), device=labels.device), channels]
        masks = masks.detach().to(bboxes)
        masks = masks if activate_map else masks.sigmoid()
        return paste_masks(masks, bboxes.detach(), (height, width), threshold)
