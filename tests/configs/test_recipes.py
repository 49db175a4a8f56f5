"""The shipped configs against the published recipes."""

import re
from functools import cache

import pytest
import torch
from mmengine.config import Config
from mmengine.optim import OptimWrapper, build_optim_wrapper
from mmengine.registry import PARAM_SCHEDULERS, init_default_scope

from rdnet_mm.engine.build import model_of
from rdnet_mm.weights.zoo import config_path

# lr, weight decay, drop path, layer decay
RELEASED = {
    'upernet_rdnet_t_ade20k': (8e-5, 0.03, 0.1, 0.9),
    'upernet_rdnet_s_ade20k': (8e-5, 0.03, 0.2, 0.9),
    'upernet_rdnet_b_ade20k': (8e-5, 0.01, 0.2, 0.9),
    'mask_rcnn_rdnet_t_3x_coco': (3e-4, 0.05, 0.2, 0.95),
    'cascade_mask_rcnn_rdnet_t_3x_coco': (8e-5, 0.05, 0.4, 0.8),
    'cascade_mask_rcnn_rdnet_s_3x_coco': (8e-5, 0.1, 0.4, 0.7),
    'cascade_mask_rcnn_rdnet_b_3x_coco': (8e-5, 0.05, 0.6, 0.7),
}
TEXTBOOK = {
    'rdnet_t_in1k': (1e-3, 0.05, 0.15, 1),
    'rdnet_s_in1k': (1e-3, 0.05, 0.35, 1),
    'rdnet_b_in1k': (1e-3, 0.05, 0.4, 1),
    'rdnet_l_in1k': (1e-3, 0.05, 0.5, 1),
    'rdnet_l_384_in1k': (2e-5, 1e-8, 0.6, 0.7),
    'mask_rcnn_rdnet_s_1x_coco': (2e-4, 0.05, 0.2, 0.95),
    'upernet_lcfnet_s_ade20k': (2e-4, 0.03, 0.1, 0.9),
}


@cache
def config(name):
    return Config.fromfile(config_path(name))


@pytest.mark.parametrize('name', RELEASED | TEXTBOOK)
def test_every_parameters_learning_rate_and_weight_decay(name):
    lr, weight_decay, drop_path, rate = (RELEASED | TEXTBOOK)[name]
    cfg = config(name)
    init_default_scope(cfg.default_scope)
    with torch.device('meta'):
        model = model_of(cfg)
    groups = build_optim_wrapper(model, cfg.optim_wrapper).optimizer.param_groups
    group_of = {parameter: group for group in groups for parameter in group['params']}
    blocks = len(model.backbone.blocks)
    stem, last_block, rest = (8, 8 - blocks, -2) if name in RELEASED else (blocks + 1, 1, 0)
    for key, parameter in model.named_parameters():
        power = stem if key.startswith('backbone.stem.') else rest
        if block := re.match(r'backbone\.blocks\.(\d+)', key):
            power = last_block + blocks - 1 - int(block[1])
        assert group_of[parameter]['lr'] == pytest.approx(lr * rate**power), key
        assert group_of[parameter]['weight_decay'] == weight_decay * (parameter.ndim > 1), key
    assert cfg.model.backbone.drop_path_rate == drop_path
    assert cfg.total_batch == (512 if 'in1k' in name else 16)


def factors(cfg, epoch_steps):
    """The learning rate of each step, as a share of the base rate."""
    epochs = cfg.train_cfg.get('max_epochs', 1)
    steps = cfg.train_cfg.get('max_iters') or epochs * epoch_steps
    optimizer = OptimWrapper(torch.optim.SGD([torch.zeros(1)], lr=1.0))
    schedulers = [
        PARAM_SCHEDULERS.build(
            {'end': epochs if s.get('by_epoch', True) else steps, **s},
            default_args=dict(optimizer=optimizer, epoch_length=epoch_steps),
        )
        for s in cfg.param_scheduler
    ]
    optimizer.step()
    values = []
    for step in range(1, steps + 1):
        values.append(optimizer.param_groups[0]['lr'])
        for scheduler in schedulers:
            if not scheduler.by_epoch or step % epoch_steps == 0:
                scheduler.step()
    return values


def coco(warm_up, *drops):
    first, second = (epoch * 1000 for epoch in drops)
    points = {0: 1e-3, warm_up // 2: 0.5, warm_up: 1, first - 1: 1, first: 0.1}
    return points | {second - 1: 0.1, second: 0.01}


@pytest.mark.parametrize(
    ('name', 'epoch_steps', 'length', 'points'),
    [
        (
            'upernet_rdnet_t_ade20k',
            1263,
            160_000,
            {0: 6e-6, 750: 0.5 * (1 - 750 / 160e3), 1500: 1 - 1500 / 160e3, 80_000: 0.5, -1: 0},
        ),
        ('mask_rcnn_rdnet_t_1x_coco', 1000, 12_000, coco(500, 8, 11)),
        ('mask_rcnn_rdnet_t_3x_coco', 1000, 36_000, coco(1500, 27, 33)),
        ('cascade_mask_rcnn_rdnet_b_3x_coco', 1000, 36_000, coco(1000, 27, 33)),
        ('lcf_resnet110_cifar100', 10, 3000, {1499: 1, 1500: 0.1, 2250: 0.01}),
    ],
)
def test_the_schedule_at_its_turning_points(name, epoch_steps, length, points):
    values = factors(config(name), epoch_steps)
    assert len(values) == length
    # mmengine ends a ramp one step early, which moves its middle by a part in its length.
    assert {step: values[step] for step in points} == pytest.approx(points, rel=4e-3)


def test_table_a():
    for name, size, mixes in ('rdnet_t_in1k', 224, [0.8, 1.0]), ('rdnet_l_384_in1k', 384, []):
        cfg = config(name)
        steps = {step.type: step for step in cfg.train_dataloader.dataset.pipeline}
        augment = steps['TimmRandAugment']
        assert (augment.magnitude_level, augment.magnitude_std) == (9, 0.5)
        assert (steps['TimmRandomResizedCrop'].scale, steps['RandomErasing'].erase_prob) == (
            size,
            0.25,
        )
        assert [mix.alpha for mix in (cfg.model.train_cfg or {}).get('augments', [])] == mixes
        assert cfg.model.head.loss.label_smooth_val == 0.1


def test_upernet_tests_with_sliding_windows_and_twelve_augmentations():
    cfg = config('upernet_rdnet_t_ade20k')
    assert cfg.model.test_cfg == dict(mode='slide', crop_size=(512, 512), stride=(341, 341))
    resizes, flips, *_ = cfg.tta_pipeline[1].transforms
    assert [step.scale[1] for step in resizes] == [256, 384, 512, 640, 768, 896] and len(flips) == 2
