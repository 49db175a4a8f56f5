"""mmdet pastes each mask into an array of the image's size: 2.4 GB for 100 masks on 24 MP."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rdnet_mm.compat.classes import imported_classes
from rdnet_mm.data.run_lengths import Mask, Masks, are_large


@contextmanager
def large_masks_as_run_lengths(model: nn.Module) -> Iterator[None]:
    """In this context, the model's mask heads give `Masks` where an array would be large."""
    kinds = imported_classes('mmdet.models.roi_heads.FCNMaskHead')
    own_methods = 'FCNMaskHead._predict_by_feat_single', 'FastFCNMaskHead._predict_by_feat_single'
    heads: list[Any] = [module for module in model.modules() if isinstance(module, kinds)]
    heads = [head for head in heads if head._predict_by_feat_single.__qualname__ in own_methods]
    for head in heads:
        head._predict_by_feat_single = partial(_paste, head)
    try:
        yield
    finally:
        for head in heads:
            del head._predict_by_feat_single


def _paste(
    head: Any,
    mask_preds: Tensor,
    bboxes: Tensor,
    labels: Tensor,
    img_meta: Mapping[str, Any],
    rcnn_test_cfg: Any,
    rescale: bool = False,
    activate_map: bool = False,
) -> Tensor | Masks:
    threshold, shape = rcnn_test_cfg.mask_thr_binary, tuple(img_meta['ori_shape'][:2])
    if not (rescale and threshold > 0 and are_large(len(labels), shape)):
        arguments = mask_preds, bboxes, labels, img_meta, rcnn_test_cfg, rescale, activate_map
        return type(head)._predict_by_feat_single(head, *arguments)
    bboxes /= bboxes.new_tensor(img_meta['scale_factor']).repeat(2)  # the caller relies on this
    channels = 0 if head.class_agnostic else labels
    grids = mask_preds[torch.arange(len(labels), device=labels.device), channels].float()
    grids = grids if activate_map else grids.sigmoid()
    placed = zip(grids.detach().cpu().numpy(), bboxes.tolist(), strict=True)
    return Masks([Mask.pasted(grid, box, shape, threshold) for grid, box in placed], shape)
