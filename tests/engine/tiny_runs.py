"""Runs of a model that costs nothing, with real data sets, samplers and hooks, on either runner."""

import os
import signal
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from mmengine.config import Config
from mmengine.evaluator import BaseMetric
from mmengine.hooks import Hook
from mmengine.logging import MessageHub
from mmengine.model import BaseModel
from mmengine.registry import HOOKS, METRICS, MODELS, RUNNERS
from mmengine.utils import ManagerMixin
from torch import nn

from rdnet_mm.engine.training.signals import Stopped


@MODELS.register_module(force=True)
class Tiny(BaseModel):
    """Has the attributes that the toolboxes' hooks set, and its loss depends on each of them."""

    def __init__(self, data_preprocessor):
        super().__init__(data_preprocessor)
        self.conv, self.norm = nn.Conv2d(3, 4, 8, stride=8), nn.BatchNorm2d(4)
        self.bbox_head = nn.Module()
        self.bbox_head.use_l1, self.loss_lambda, self.epoch = False, 0.5, 0
        self.calls = []

    def set_epoch(self, epoch):
        self.epoch = epoch

    def forward(self, inputs, data_samples=None, mode='tensor'):
        out = self.norm(self.conv(inputs / 255))
        if mode != 'loss':
            return data_samples
        self.calls.append((inputs, data_samples))
        target = self.bbox_head.use_l1 + self.loss_lambda + self.epoch
        return {'loss': (out - target).abs().mean()}


@METRICS.register_module(force=True)
class Scripted(BaseMetric):
    """Gives `scores[n]` after epoch n + 1, as `score` and as `loss`. None gives no score."""

    def __init__(self, scores):
        super().__init__()
        self.scores = scores

    def process(self, *_):
        self.results.append(0)

    def compute_metrics(self, _):
        score = self.scores[MessageHub.get_current_instance().get_info('validated') - 1]
        return {'other': 0.0} if score is None else {'score': score, 'loss': score}


@HOOKS.register_module(force=True)
class Recorder(Hook):
    """Notes what each step saw, and asks for a stop in the step that STOP_AT names."""

    def __init__(self):
        self.steps = []

    def before_train_iter(self, runner, data_batch, **_):
        if os.environ.get('STOP_AT') == str(runner.iter + 1):
            signal.raise_signal(signal.SIGTERM)
        self.images = [Path(sample.img_path).stem for sample in data_batch['data_samples']]
        self.shapes = [tuple(image.shape[1:]) for image in data_batch['inputs']]
        self.lr = runner.optim_wrapper.get_lr()['lr'][0]

    def after_train_iter(self, runner, **_):
        model = runner.model
        state = dict(l1=model.bbox_head.use_l1, weight=model.loss_lambda, epoch=model.epoch)
        self.steps.append(dict(images=self.images, shapes=self.shapes, lr=self.lr, **state))

    def before_val(self, runner):
        runner.message_hub.update_info('validated', runner.epoch or runner.iter)


LOAD = [dict(type='LoadImageFromFile'), dict(type='LoadAnnotations')]


def boxes(demos, *steps):
    """The demo's 12 images for detection."""
    return dict(
        type='CocoDataset',
        data_root=str(demos['det'].root),
        ann_file='train.json',
        serialize_data=False,  # which would run the garbage collector
        data_prefix=dict(img='train'),
        metainfo=dict(classes=('disc', 'square', 'triangle')),
        pipeline=[*LOAD, *steps, dict(type='PackDetInputs')],
    )


def folders(demos, *steps):
    """The demo's 12 images for classification."""
    pipeline = [LOAD[0], *steps, dict(type='PackInputs')]
    root = str(demos['cls'].root / 'train')
    return dict(type='CustomDataset', data_root=root, pipeline=pipeline, serialize_data=False)


def tiny_config(dataset, scope='mmdet', loader=(), hooks=(), scores=None, epochs=3, **settings):
    preprocessor = {
        'mmdet': dict(type='DetDataPreprocessor'),
        'mmpretrain': dict(type='ClsDataPreprocessor', num_classes=3),
    }
    train = dict(dataset=dataset, batch_size=4, num_workers=0, sampler=dict(type='DefaultSampler'))
    cfg = dict(
        default_scope=scope,
        model=dict(type='Tiny', data_preprocessor=preprocessor[scope]),
        train_dataloader={**train, **dict(loader)},
        train_cfg=dict(by_epoch=True, max_epochs=epochs),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.1, momentum=0.9)),
        custom_hooks=[*hooks, dict(type='Recorder')],
        default_hooks={},
        randomness=dict(seed=0),
        total_batch=4,
    )
    if scores:
        evaluator = dict(type='Scripted', scores=scores)
        cfg.update(val_dataloader=train, val_evaluator=evaluator, val_cfg={})
    return Config({**cfg, **settings})


def _forget_instances(manager=ManagerMixin):
    manager._instance_dict.clear()
    for child in manager.__subclasses__():
        _forget_instances(child)


def build(cfg, work_dir='run', runner_type='RecipeRunner', **settings):
    for manager in ManagerMixin.__subclasses__():
        _forget_instances(manager)
    cfg = deepcopy(cfg)
    if runner_type == 'RecipeRunner':
        cfg.default_hooks.curves = None  # drawing would take longer than the run
    cfg.merge_from_dict(dict(work_dir=work_dir, runner_type=runner_type, **settings))
    return RUNNERS.build(cfg)


def train(cfg, work_dir='run', runner_type='RecipeRunner', **settings):
    runner = build(cfg, work_dir, runner_type, **settings)
    runner.train()
    return runner


def stop_at(step, cfg, **settings):
    runner = build(cfg, **settings)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Stopped):
        patch.setenv('STOP_AT', str(step))
        runner.train()
    return runner


def steps_of(runner):
    return next(hook for hook in runner.hooks if isinstance(hook, Recorder)).steps


def assert_same_weights(runner, other, **tolerance):
    states = [run.model.state_dict() for run in (runner, other)]
    torch.testing.assert_close(*states, **tolerance)
