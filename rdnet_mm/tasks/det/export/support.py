"""Which detectors `WholeDetector` reproduces.

The layers of a head are traced, so they may be anything. The code between the heads is written
anew, so a part must keep mmdet's version of each method that this code stands in for.
"""

from collections.abc import Iterator
from typing import Any

from mmcv.ops import RoIAlign
from mmdet.models import (
    BBoxHead,
    CascadeRoIHead,
    DetDataPreprocessor,
    FCNMaskHead,
    RPNHead,
    SingleRoIExtractor,
    StandardRoIHead,
    TwoStageDetector,
)
from mmdet.models.roi_heads import BaseRoIExtractor
from mmdet.models.task_modules import AnchorGenerator

from rdnet_mm.models.targets import is_plain_coder, keeps_methods

_BY_FEATURES = 'predict_by_feat', '_predict_by_feat_single'
_ROI_METHODS = 'predict', 'predict_bbox', 'predict_mask', '_bbox_forward', '_mask_forward'


def unsupported_parts(model: Any) -> Iterator[str]:
    """Name what the graph would get wrong in a model of stock parts. Only the first is needed."""
    if not (keeps_methods(model, TwoStageDetector, 'predict', 'extract_feat') and model.with_rpn):
        yield f'{type(model).__name__}, which is not a Faster, Mask or Cascade R-CNN'
        return
    if not isinstance(model.data_preprocessor, DetDataPreprocessor):
        yield _named('data preprocessor', model.data_preprocessor)
    yield from _in_rpn(model.rpn_head)
    yield from _in_roi_head(model.roi_head)


def _in_rpn(head: Any) -> Iterator[str]:
    if not keeps_methods(head, RPNHead, 'predict', *_BY_FEATURES, '_bbox_post_process'):
        yield _named('RPN head', head)
        return
    anchors = head.prior_generator
    if not keeps_methods(anchors, AnchorGenerator, 'grid_priors') or anchors.use_box_type:
        yield _named('anchor generator', anchors)
    if not head.use_sigmoid_cls:
        yield "an RPN's softmax scores"
    yield from _in_coder(head.bbox_coder)
    yield from _in_test_cfg('rpn', head.test_cfg, 'nms_pre', 'max_per_img')


def _in_roi_head(head: Any) -> Iterator[str]:
    if not (
        keeps_methods(head, StandardRoIHead, *_ROI_METHODS)
        or keeps_methods(head, CascadeRoIHead, *_ROI_METHODS, '_refine_roi')
    ):
        yield _named('RoI head', head)
        return
    for extractor in (part for part in head.modules() if isinstance(part, BaseRoIExtractor)):
        if not keeps_methods(extractor, SingleRoIExtractor, 'forward'):
            yield _named('RoI extractor', extractor)
        for layer in extractor.roi_layers:
            if type(layer) is not RoIAlign or not layer.aligned or layer.pool_mode != 'avg':
                yield f'the RoI layer {layer}'
    for box_head in stages(head, 'bbox_head'):
        if not keeps_methods(box_head, BBoxHead, *_BY_FEATURES, 'regress_by_class'):
            yield _named('box head', box_head)
            return
        if not (box_head.with_cls and box_head.with_reg):
            yield 'a box head without scores or without regression'
        if box_head.custom_cls_channels or box_head.custom_activation:
            yield _named('scores of', box_head.loss_cls)
        yield from _in_coder(box_head.bbox_coder)
    for mask_head in stages(head, 'mask_head'):
        if not keeps_methods(mask_head, FCNMaskHead, *_BY_FEATURES):
            yield _named('mask head', mask_head)
    yield from _in_test_cfg('rcnn', head.test_cfg, 'max_per_img')


def stages(roi_head: Any, name: str) -> list[Any]:
    """A RoI head's box heads or mask heads: one for each stage of a cascade, or else one."""
    part = getattr(roi_head, name, None)
    if part is None:
        return []
    return list(part) if isinstance(roi_head, CascadeRoIHead) else [part]


def _in_coder(coder: Any) -> Iterator[str]:
    if not is_plain_coder(coder):
        flags = [flag for flag in ('add_ctr_clamp', 'use_box_type') if getattr(coder, flag, False)]
        yield ' with '.join([_named('box coder', coder), *flags])


def _in_test_cfg(name: str, cfg: Any, *limits: str) -> Iterator[str]:
    cfg = cfg or {}
    nms = {'type': 'nms', **(cfg.get('nms') or {})}
    # `split_thr` only chooses how mmcv goes about it.
    if nms['type'] != 'nms' or nms.keys() - {'split_thr'} != {'type', 'iou_threshold'}:
        yield f'model.test_cfg.{name}.nms={cfg.get("nms")}'
    for limit in limits:
        if not (cfg.get(limit) or 0) > 0:
            yield f'model.test_cfg.{name}.{limit}={cfg.get(limit)}, which sets no limit'


def _named(role: str, part: Any) -> str:
    return f'the {role} {type(part).__name__}'
