"""What `new` chooses for training, and the flags that override it."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from mmengine.dataset import pseudo_collate
from mmengine.registry import HOOKS
from PIL import Image

from rdnet_mm.authoring.inputs import choose_inputs
from rdnet_mm.authoring.new import config_for
from rdnet_mm.authoring.swap import swap
from rdnet_mm.cfg.read import read_config
from rdnet_mm.data.survey import Hints, survey
from rdnet_mm.engine.build import model_of
from rdnet_mm.engine.check import build_datasets
from rdnet_mm.tasks import task_named
from rdnet_mm.tasks.recipe import Choices, class_weights
from tests.helpers import cli, cli_error
from tests.tiny_backbone import tiny_rdnet  # noqa: F401


def new(root, *flags):
    cli('new', root, '--out', 'new.py', *flags)
    return read_config('new.py')


@pytest.mark.parametrize(
    ('task', 'flags', 'size'),
    [('seg', (), 128), ('seg', ('--scale', 'native'), 64), ('cls', (), 96), ('det', (), 64)],
)
def test_size_is_what_the_network_sees_and_epochs_are_exact(demos, task, flags, size):
    cfg = new(demos[task].root, '--size', size, '--epochs', 3, *flags)
    split = 'val' if task == 'det' else 'train'  # a detector trains at random sizes around it
    batch = pseudo_collate([build_datasets(cfg, [split])[split][0]])
    images = model_of(cfg).data_preprocessor(batch, training=split == 'train')['inputs']
    assert images.shape[2:] == (size, size)
    crops = (96 / size) ** 2 if flags else 1
    assert 0 <= cfg.train_cfg.max_iters * cfg.total_batch - 3 * 12 * crops < cfg.total_batch


@pytest.mark.parametrize(
    ('task', 'flags', 'message'),
    [
        ('det', ('--loss', 'ce+dice'), '--loss is for segmentation'),
        ('det', ('--class-weights', 'auto'), 'ClassBalancedDataset'),
        ('cls', ('--loss', 'ce+dice'), '--loss is for segmentation'),
        ('cls', ('--epochs', 3, '--patience', 3), 'could never stop'),
    ],
)
def test_a_flag_that_cannot_apply_is_refused(demos, task, flags, message):
    assert message in cli_error('new', demos[task].root, '--out', 'new.py', *flags)
    assert not Path('new.py').exists()


def test_a_size_that_the_strides_do_not_divide_is_refused(capsys):
    with pytest.raises(SystemExit):
        cli('new', 'data', '--out', 'new.py', '--size', 100)
    assert '100 is not a multiple of 32' in capsys.readouterr().err


@pytest.mark.parametrize(('loss', 'weights'), [('ce', 'none'), ('ce+dice', 'auto')])
def test_a_segmentor_trains_on_the_loss_that_was_asked_for(demos, loss, weights):
    cfg = new(demos['seg'].root, '--loss', loss, '--class-weights', weights)
    sample = build_datasets(cfg, ['train'])['train'][0]['data_samples']
    head, logits = model_of(cfg).decode_head, torch.randn(1, 4, *sample.gt_sem_seg.shape)
    losses = head.loss_by_feat(logits, [sample])
    masks = [np.array(Image.open(path)) for path in demos['seg'].root.glob('masks/train/*')]
    weight = torch.tensor(np.bincount(np.ravel(masks)) ** -0.5) if weights == 'auto' else None
    labels = sample.gt_sem_seg.data
    expected = F.cross_entropy(logits.double(), labels, weight, ignore_index=255)
    assert float(losses['loss_ce']) == pytest.approx(float(expected), rel=2e-3)  # three digits
    assert ('loss_dice' in losses) == (loss == 'ce+dice')


def test_a_classifier_weights_a_rare_class(demos):
    shutil.copytree(demos['cls'].root, 'data')
    for path in sorted(Path('data/train/disc').iterdir())[1:]:
        path.unlink()
    counts = np.array(
        [len(list(folder.iterdir())) for folder in sorted(Path('data/train').glob('*'))]
    )
    loss = model_of(new('data', '--class-weights', 'auto')).head.loss_module
    each = loss(torch.zeros(3, 3), torch.arange(3), reduction_override='none') / np.log(3)
    assert each.numpy() == pytest.approx(counts.sum() / np.sqrt(counts).sum() / counts**0.5, 1e-2)


def test_a_very_rare_or_absent_class_gets_ten_times_the_commonest_weight():
    common, rare, absent = class_weights([10**9, 5, 0])
    assert rare == absent == pytest.approx(10 * common)


def test_a_small_head_starts_as_its_init_cfg_says(demos):
    head = model_of(new(demos['seg'].root)).decode_head
    head.init_weights()
    assert head.channels == 64 and head.conv_seg.weight.std().item() == pytest.approx(0.3, rel=0.2)
    for layer in head.bottleneck, head.fpn_bottleneck, *head.lateral_convs:
        weight = layer.conv.weight
        assert weight.abs().max().item() == pytest.approx(weight[0].numel() ** -0.5, rel=0.05)


@pytest.mark.parametrize(('flags', 'light'), [((), False), (('--epochs', 10), True)])
def test_a_run_of_few_epochs_is_regularised_less(demos, flags, light):
    cfg = new(demos['seg'].root, *flags)
    steps = {step.type: step for step in cfg.train_dataloader.dataset.pipeline}
    assert ('PhotoMetricDistortion' not in steps) == light
    assert steps['RandomResize'].ratio_range == ((0.75, 1.5) if light else (0.5, 2.0))
    assert cfg.model.backbone.drop_path_rate == (0 if light else 0.1)


def test_data_the_size_of_ade20k_gets_the_published_recipe(demos):
    root, recipe = demos['seg'].root, task_named('seg').recipe
    found = survey(root, Hints())
    inputs, _ = choose_inputs(found, recipe, root, 'fit')
    large = replace(found, images={**found.images, 'train': 20_210})
    cfg, _ = config_for(large, recipe, inputs, root, 'rdnet_t', False, Choices())
    stock = read_config(recipe.base_config(found)).model
    for name in 'decode_head', 'auxiliary_head':
        for key in 'channels', 'loss_decode', 'init_cfg':
            assert cfg.model[name].get(key) == stock[name].get(key)
    assert (cfg.total_batch, cfg.optim_wrapper.optimizer.lr) == (16, 1e-4)
    assert cfg.optim_wrapper.paramwise_cfg == {'decay_rate': 0.9}
    assert cfg.param_scheduler[0].end == 1500


def test_swap_gives_a_short_run_the_learning_rates_that_new_would(demos):
    written = new(demos['cls'].root)
    original = read_config('mmpretrain::resnet/resnet18_8xb32_in1k.py')
    original.train_cfg = written.train_cfg
    swapped, _ = swap(original, 'rdnet_t')
    assert swapped.optim_wrapper.optimizer.lr == written.optim_wrapper.optimizer.lr > 1e-3
    assert swapped.optim_wrapper.paramwise_cfg == written.optim_wrapper.paramwise_cfg
    assert swapped.optim_wrapper.paramwise_cfg.custom_keys['backbone.'].lr_mult < 0.5
    assert swapped.param_scheduler[0] == written.param_scheduler[0]  # the warm-up


def test_swap_keeps_the_backbones_share_of_a_learning_rate_that_it_keeps(demos):
    written = new(demos['cls'].root, '--epochs', 2000)
    assert written.optim_wrapper.paramwise_cfg.custom_keys
    assert swap(written, 'rdnet_t')[0].optim_wrapper == written.optim_wrapper


def test_patience_counts_only_once_a_detector_scores(demos):
    (hook,) = map(HOOKS.build, new(demos['det'].root, '--patience', 2).custom_hooks)
    stops = [hook._check_stop_condition(ap)[0] for ap in (0, 0, 0, 0, 0.01, 0.02, 0.02, 0)]
    assert stops == [False] * 7 + [True]
