"""The workloads that are estimated. Each takes `stock`, and returns the `Trace` of one step.

A step is forward, loss and backward in eager bfloat16. The optimizer is left out on both sides.
"""

from copy import deepcopy
from functools import partial

import timm
import torch
from mmdet.testing import demo_mm_inputs
from mmengine.registry import init_default_scope

from benchmarks.cost_model.shapes import hollow, hollow_out
from benchmarks.cost_model.trace import Trace
from benchmarks.stock import MASK_RCNN_R50, UPERNET_CONVNEXT, both_configs
from rdnet_mm.engine.build import model_of
from rdnet_mm.nn import RDNet
from rdnet_mm.tasks import task_named

autocast = partial(torch.autocast, 'cuda', torch.bfloat16)


def training_step(cfg, batch, methods):
    init_default_scope(cfg.default_scope)
    model = hollow_out(model_of(cfg))

    def work():
        torch.manual_seed(0)
        with autocast():
            losses = model(**model.data_preprocessor(deepcopy(batch), True), mode='loss')
        model.parse_losses(losses)[0].backward()
        model.zero_grad()

    parts = {name: name.split('.') for name in ['backbone.forward', *methods]}
    return Trace(work, {name: (getattr(model, a), b) for name, (a, b) in parts.items()})


def upernet(stock, count, shape=(512, 512), name='upernet_rdnet_t_ade20k'):
    cfg = both_configs(name)[not stock]
    cfg.model.data_preprocessor.size = shape
    heads, steps = ('decode_head', 'auxiliary_head'), ('forward', 'loss_by_feat')
    methods = [f'{head}.{step}' for head in heads for step in steps]
    return training_step(cfg, task_named('seg').random_batch(count, shape, 150), methods)


def mask_rcnn(stock, count, shape=(800, 1216), name='mask_rcnn_rdnet_t_1x_coco'):
    cfg = both_configs(name)[not stock]
    objects = [7] * count  # COCO's mean
    batch = demo_mm_inputs(count, [[3, *shape]] * count, objects, num_classes=3, with_mask=True)
    methods = 'neck.forward', 'rpn_head.loss_and_predict', 'roi_head.loss'
    return training_step(cfg, batch, methods)


def backbone(stock, count, training, shape=(224, 224)):
    theirs = partial(timm.create_model, 'rdnet_tiny', features_only=True, out_indices=[3])
    model = hollow_out(theirs() if stock else RDNet('tiny')).train(training)
    images = hollow(torch.empty(count, 3, *shape, device='meta'))

    def work():
        with torch.set_grad_enabled(training), autocast():
            (features,) = model(images)
        if training:
            features.sum().backward()
            model.zero_grad()

    return Trace(work, {'backbone.forward': (model, 'forward')})


CASES = {
    'upernet8': partial(upernet, count=8),
    'upernet2': partial(upernet, count=2),
    'mask_rcnn2': partial(mask_rcnn, count=2),
    'train128': partial(backbone, count=128, training=True),
    'infer128': partial(backbone, count=128, training=False),
    'keep_upernet8': partial(upernet, count=8, name=UPERNET_CONVNEXT),
    'keep_upernet2': partial(upernet, count=2, name=UPERNET_CONVNEXT),
    'keep_mask_rcnn2': partial(mask_rcnn, count=2, name=MASK_RCNN_R50),
}
