"""A detector's validation loss, against mmdet's own loss on labels resized with the image."""

import json
import random
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.config import Config
from mmengine.dataset import pseudo_collate

from rdnet_mm.cfg.options import apply_options
from rdnet_mm.cfg.read import read_config
from rdnet_mm.data.randomness import reseed
from rdnet_mm.engine.check import build_datasets
from rdnet_mm.engine.options import enable_tta
from rdnet_mm.engine.training.run import build_runner
from tests.helpers import ROOT, log_of, read_metrics, reset_mmengine, shell

LOAD, PACK = dict(type='LoadImageFromFile'), dict(type='PackDetInputs')
RESIZE = dict(type='Resize', scale=(150, 110), keep_ratio=False)
LABELS = dict(type='LoadAnnotations', with_mask=True)
USUAL, AS_IN_TRAINING = [LOAD, RESIZE, LABELS, PACK], [LOAD, LABELS, RESIZE, PACK]


@pytest.fixture
def cfg(demos):
    cfg = apply_options(read_config(str(demos['det'].config)), (), str(demos['det'].root))
    cfg.test_dataloader.dataset.update(pipeline=USUAL, indices=4)
    cfg.test_dataloader.batch_size = 3
    cfg.model.neck.norm_cfg = cfg.model.roi_head.mask_head.norm_cfg = dict(type='BN')
    cfg.test_evaluator.metric, cfg.work_dir = 'bbox', 'run'
    return cfg


def runner_of(cfg):
    reset_mmengine()
    return build_runner(deepcopy(cfg), ['test'])


@torch.no_grad()
def direct_loss(cfg, original):
    cfg = deepcopy(cfg)
    cfg.test_dataloader.dataset.pipeline = AS_IN_TRAINING
    dataset, losses = build_datasets(cfg, ['test'])['test'], []
    for i in range(len(dataset)):
        model = deepcopy(original)  # a loss may count what it sees
        data = model.data_preprocessor(pseudo_collate([dataset[i]]), training=True)
        reseed(0)
        torch.manual_seed(torch.initial_seed())  # the GPU's generator
        losses.append(float(model.parse_losses(model(**data, mode='loss'))[0]))
    return np.mean(losses)


@pytest.mark.parametrize('pipeline', [USUAL, AS_IN_TRAINING], ids=['unresized', 'resized'])
def test_it_is_the_mean_training_loss_and_leaves_no_trace(cfg, pipeline):
    cfg.test_dataloader.dataset.pipeline = pipeline
    cfg.model.roi_head.bbox_head.loss_cls = dict(type='SeesawLoss', num_classes=3)  # has counters
    runner = runner_of(cfg)
    before, passes = deepcopy(runner.model.state_dict()), []
    runner.model.backbone.register_forward_hook(lambda *_: passes.append(1))
    loss = runner.test()['loss']
    assert len(passes) == 2  # one for each batch
    torch.testing.assert_close(runner.model.state_dict(), before, rtol=0, atol=0)
    assert not any(module.training for module in runner.model.modules())
    assert runner.test()['loss'] == loss

    assert loss == pytest.approx(direct_loss(cfg, runner.model), abs=2e-5)


def test_the_generators_and_the_other_scores_are_as_without_it(cfg):
    outcomes = []
    for hook in None, dict(type='DetLossHook'):
        cfg.default_hooks.loss = hook
        scores = runner_of(cfg).test()
        assert ('loss' in scores) == bool(hook)
        scores.pop('loss', None)
        scores = {name: value for name, value in scores.items() if 'time' not in name}
        outcomes.append((scores, random.random(), np.random.rand(), float(torch.rand(()))))
    assert outcomes[0] == outcomes[1]


def test_a_head_takes_its_training_branch(cfg):
    """FCOS scales its boxes by the stride only outside training."""
    stock = read_config('mmdet::fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py').model
    head = dict(num_classes=3, in_channels=32, feat_channels=32, stacked_convs=1, norm_on_bbox=True)
    stock.bbox_head.update(head)
    parts = {key: cfg.model[key] for key in ('backbone', 'neck', 'data_preprocessor')}
    cfg.model = Config({**stock, **parts})._cfg_dict
    cfg.model.neck.update(start_level=1, norm_cfg=None)
    cfg.model.backbone.out_norm_cfg = None
    runner = runner_of(cfg)
    loss = runner.test()['loss']
    assert loss != pytest.approx(direct_loss(cfg, runner.model), abs=1e-3)
    runner.model.bbox_head.train()
    assert loss == pytest.approx(direct_loss(cfg, runner.model), abs=2e-5)


def test_training_validates_to_the_loss_that_test_gives_and_can_keep_the_lowest(demos):
    best = 'default_hooks.checkpoint.save_best=loss', 'default_hooks.checkpoint.rule=less'
    checkpoint = demos['det'].train('run', '--max-iters', 1, '--cfg-options', *best)
    assert list(Path('run').glob('best_loss_*.pth'))
    assert f'loss: {demos["det"].test(checkpoint)["loss"]:.4f}' in log_of('run').split('(val)')[-1]


def without_labels(cfg):
    dataset = cfg.test_dataloader.dataset
    coco = json.loads(Path(dataset.data_root, dataset.ann_file).read_text())
    Path('images.json').write_text(json.dumps({**coco, 'annotations': []}))
    dataset.ann_file = str(Path('images.json').absolute())


def with_tta(cfg):
    cfg.model.roi_head.update(mask_head=None, mask_roi_extractor=None)
    enable_tta(cfg)


def with_pipeline(*steps):
    return lambda cfg: cfg.test_dataloader.dataset.update(pipeline=[LOAD, *steps, PACK])


def with_tiles(cfg):
    cfg.model.test_cfg.tiles = dict(crop_size=(96, 96), stride=(64, 64))
    with_pipeline(RESIZE, LABELS)(cfg)


@pytest.mark.parametrize(
    ('edit', 'reason'),
    [
        (without_labels, 'the images have no labels'),
        (with_tta, 'DetTTAModel has no training loss'),
        (with_tiles, 'the detector sees each image in tiles'),
        (with_pipeline(RESIZE), 'the pipeline has no `LoadAnnotations`'),
        (with_pipeline(RESIZE, dict(type='RandomFlip', prob=1.0), LABELS), 'the labels are loaded'),
        (with_pipeline(RESIZE, dict(type='LoadAnnotations')), "the model's loss does not run"),
    ],
)
def test_there_is_no_loss_rather_than_a_wrong_one(cfg, edit, reason):
    edit(cfg)
    scores = runner_of(cfg).test()
    assert 'coco/bbox_mAP' in scores and 'loss' not in scores
    assert f'no loss among the scores, because {reason}' in log_of('run')


@pytest.mark.slow
def test_two_ranks_give_the_loss_of_one(demos, trained):
    """The nine images leave one rank with a repeated one, which must not count."""
    det, out = demos['det'], ('--out', 'two.json', '--out-item', 'metrics')
    shell(ROOT / 'tools/dist_test.sh', det.config, trained('det'), 2, *det.args('two'), *out)
    assert read_metrics('two.json')['loss'] == pytest.approx(
        det.test(trained('det'))['loss'], abs=2e-5
    )
