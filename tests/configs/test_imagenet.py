"""The ImageNet recipes against timm, with the settings that the authors of RDNet released."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.config import Config
from mmengine.registry import MODELS, init_default_scope
from mmpretrain.registry import TRANSFORMS
from PIL import Image
from timm.scheduler import create_scheduler_v2

from rdnet_mm.cfg.read import read_config
from rdnet_mm.cfg.walk import plain
from rdnet_mm.engine.training.schedule import fit_schedule
from rdnet_mm.weights.zoo import config_path
from tests.configs.test_recipes import config, factors
from tests.helpers import cli, last_checkpoint, weights

FROM_SCRATCH = dict(lr=1e-3, num_epochs=300, warmup_epochs=20, warmup_lr=1e-4, min_lr=1e-6)
FINE_TUNING = dict(lr=2e-5, num_epochs=30, warmup_epochs=5, warmup_lr=1e-6, min_lr=1e-6)


def timms_rates(epoch_steps, lr, **settings):
    """Each step's learning rate as a share of `lr`, with the calls of timm's training script."""
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=lr)
    scheduler, epochs = create_scheduler_v2(optimizer, updates_per_epoch=epoch_steps, **settings)
    rates = []
    for epoch in range(epochs):
        for _ in range(epoch_steps):
            rates.append(optimizer.param_groups[0]['lr'] / lr)
            scheduler.step_update(len(rates))
        scheduler.step(epoch + 1)
    return rates


@pytest.mark.parametrize('name', [*(f'rdnet_{size}_in1k' for size in 'tsbl'), 'rdnet_l_384_in1k'])
def test_every_steps_learning_rate_is_timms(name):
    settings = FINE_TUNING if '384' in name else FROM_SCRATCH
    assert factors(config(name), 3) == pytest.approx(timms_rates(3, **settings), rel=1e-9)


def test_max_iters_fits_the_warm_up_and_the_cosine():
    fitted = fit_schedule(config('rdnet_t_in1k').param_scheduler, 300 * 2502, 150, 2502)
    cfg = Config(dict(param_scheduler=fitted, train_cfg=dict(max_iters=150)))
    expected = timms_rates(1, **dict(FROM_SCRATCH, num_epochs=150, warmup_epochs=10))
    assert factors(cfg, 2502) == pytest.approx(expected, rel=1e-9)


def test_training_resizes_with_bilinear_or_bicubic_at_random():
    steps = config('rdnet_t_in1k').train_dataloader.dataset.pipeline
    whole = dict(crop_ratio_range=(1, 1), aspect_ratio_range=(1, 1))
    crop, image = TRANSFORMS.build(dict(steps[1], **whole)), Image.effect_noise((40, 40), 60)
    image = image.convert('RGB')
    kinds = Image.Resampling.BILINEAR, Image.Resampling.BICUBIC
    expected = {image.resize((224, 224), kind).tobytes(): kind for kind in kinds}
    np.random.seed(0)
    drawn = Counter(expected[crop(dict(img=np.array(image)))['img'].tobytes()] for _ in range(100))
    assert all(35 < drawn[kind] < 65 for kind in kinds)

    stock = TRANSFORMS.build(dict(steps[3], type='RandAugment')).transforms
    ours = TRANSFORMS.build(steps[3]).transforms
    assert Counter(map(type, ours)) == Counter(map(type, stock * 2))
    used = Counter(op.interpolation for op in ours if hasattr(op, 'interpolation'))
    assert used == dict(bilinear=5, bicubic=5)  # a rotation, two shears and two shifts


def test_a_new_classifier_starts_as_timms_does():
    init_default_scope('mmpretrain')
    head = MODELS.build(config('rdnet_t_in1k').model.head)
    torch.manual_seed(1)
    head.init_weights()
    torch.manual_seed(1)
    torch.testing.assert_close(head.fc.weight, torch.nn.Linear(1040, 1000).weight)
    assert not head.fc.bias.any()


def test_fine_tuning_scales_the_loaded_classifier_once(demos, trained):
    cls, start = demos['cls'], weights(trained('cls'))
    Path('tune.py').write_text(
        f'_base_ = {str(cls.config)!r}\n'
        f'load_from = {str(trained("cls"))!r}\n'
        f'default_hooks = {plain(config("rdnet_l_384_in1k").default_hooks)}\n'
        'optim_wrapper = dict(optimizer=dict(lr=0.0))\n'
    )
    for flags in ('--max-iters', 1), ('--max-iters', 2, '--resume'):
        cli('train', 'tune.py', *cls.args('run'), '--no-validate', *flags)
        expected = {k: v * 1e-3 if k.startswith('head.fc.') else v for k, v in start.items()}
        torch.testing.assert_close(weights(last_checkpoint('run')), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ('name', 'warm_up', 'start', 'end', 'std'),
    [
        ('rdnet_t_in1k', 20, 0.1, 1e-3, 0.01),
        ('rdnet_l_384_in1k', 5, 0.05, 0.05, 1e-5),
        ('rdnet_t_cars', 5, 0.01, 0.01, 0.01),
    ],
)
def test_a_config_that_the_first_release_swapped_keeps_its_recipe(name, warm_up, start, end, std):
    Path('old.py').write_text(
        '# Written by `rdnet-mm swap`: the base, with rdnet_s as its backbone.\n'
        f'_base_ = {str(config_path(name))!r}\n'
    )
    cfg, stepped = read_config('old.py'), dict(convert_to_iter_based=True)
    assert cfg.param_scheduler == [
        dict(type='LinearLR', start_factor=start, end=warm_up, **stepped),
        dict(type='CosineAnnealingLR', eta_min_ratio=end, begin=warm_up, **stepped),
    ]
    assert 'auto_loader' not in cfg
    _, crop, _, augment, *_ = cfg.train_dataloader.dataset.pipeline
    assert (crop.type, crop.interpolation) == ('RandomResizedCrop', 'bicubic')
    assert augment.type == 'RandAugment' and 'scale_classifier' not in cfg.default_hooks
    assert cfg.model.head.init_cfg == dict(type='Normal', layer='Linear', std=pytest.approx(std))
