"""The forward pass that papers measure."""

from collections.abc import Callable
from typing import Any

import torch
from mmengine.config import Config

from rdnet_mm.cfg.walk import nodes
from rdnet_mm.engine.build import class_count
from rdnet_mm.tasks.samples import random_batch


def usual_shape(cfg: Config) -> tuple[int, int]:
    """The (height, width) at which papers report this task's cost."""
    dense = {'mmseg': (512, 2048), 'mmdet': (800, 1280)}
    if cfg.default_scope in dense:
        return dense[cfg.default_scope]
    steps = nodes([cfg.get('test_dataloader'), cfg.get('train_dataloader')])
    size = next((step['crop_size'] for step in steps if 'crop_size' in step), 224)
    return (size, size) if isinstance(size, int) else (size[1], size[0])


def input_shape(cfg: Config) -> tuple[int, int]:
    """A (height, width) that the network is given in use: for a segmentor, its crop."""
    if cfg.default_scope == 'mmseg':
        settings = cfg.model.get('data_preprocessor') or cfg.get('data_preprocessor') or {}
        height, width = settings.get('size') or (512, 512)
        return height, width
    return (512, 640) if cfg.default_scope == 'mmdet' else usual_shape(cfg)


def forward_pass(cfg: Config, model: Any, shape: tuple[int, int]) -> Callable[[], Any]:
    """One image through the network, without post-processing.

    A segmentor runs on the whole image, with no auxiliary head. A two-stage detector runs its box
    heads on all of its proposals, and its mask heads on 100.
    """
    batch = random_batch(cfg.default_scope, 1, shape, class_count(cfg))
    data = model.eval().data_preprocessor(batch)
    model.requires_grad_(False)
    roi_head = type(getattr(model, 'roi_head', None)).__name__.removeprefix('Batched')
    if roi_head in ('StandardRoIHead', 'CascadeRoIHead'):
        return lambda: _two_stage(model, **data)
    return lambda: model(**data, mode='tensor')


def _two_stage(model: Any, inputs: torch.Tensor, data_samples: list[Any]) -> None:
    """mmdet 3's own `tensor` mode gives a cascade's mask heads every proposal."""
    head = model.roi_head
    features = model.extract_feat(inputs)
    (proposals,) = model.rpn_head.predict(features, data_samples)
    rois = torch.nn.functional.pad(proposals.bboxes, (1, 0))  # all of image 0
    stages = [[i] for i in range(head.num_stages)] if hasattr(head, 'num_stages') else [[]]
    for stage in stages:
        head._bbox_forward(*stage, features, rois)
        if head.with_mask:
            head._mask_forward(*stage, features, rois[:100])
