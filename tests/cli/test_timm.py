"""`--backbone timm/NAME`, from the command line to a trained checkpoint."""

from pathlib import Path

import pytest
import timm
import torch
from mmengine.config import Config

from rdnet_mm.authoring.swap import swap
from rdnet_mm.cfg.read import read_config
from rdnet_mm.engine.build import model_of, trained_model
from tests.helpers import cli, cli_error, last_checkpoint, log_of


@pytest.mark.parametrize(
    ('task', 'arch'), [('seg', 'test_resnet'), ('det', 'test_convnext'), ('cls', 'test_convnext')]
)
def test_a_swapped_config_trains_and_its_checkpoint_needs_no_download(demos, server, task, arch):
    start = timm.create_model(arch).state_dict()
    torch.save(start, 'start.pth')
    cli('swap', demos[task].config, '--backbone', f'timm/{arch}', '--out', 'new.py')
    flags = '--max-iters', 2, '--no-validate', '--pretrained', 'start.pth'
    cli('train', 'new.py', *demos[task].args('run'), *flags)
    assert f'into timm/{arch}.r160_in1k from start.pth' in log_of('run')

    cfg = Config.fromfile('new.py')
    assert cfg.model.backbone.init_cfg.checkpoint == f'hf://timm/{arch}.r160_in1k'
    model = trained_model(cfg, str(last_checkpoint('run')))
    assert server.requests == []
    for name, parameter in model.backbone.net.named_parameters():
        torch.testing.assert_close(parameter, start[name], rtol=0, atol=0.02)
    assert any(not p.equal(start[n]) for n, p in model.backbone.net.named_parameters())
    # These models were trained on pixels from -1 to 1, not with ImageNet's mean and std.
    assert model.data_preprocessor.std.flatten().tolist() == [127.5] * 3


def test_new_takes_a_model_whose_classifier_reads_a_wider_vector(demos):
    cli('new', demos['cls'].root, '--backbone', 'timm/test_efficientnet', '--out', 'new.py')
    model = model_of(Config.fromfile('new.py'))
    expected = timm.create_model('test_efficientnet').classifier.in_features
    assert model.head.fc.in_features == expected
    assert model(torch.zeros(2, 3, 64, 64)).shape[0] == 2


def test_a_config_with_bands_keeps_its_own_normalisation(demos):
    cfg = read_config(str(demos['seg'].config))
    cfg.train_dataloader.dataset.pipeline[0] = dict(type='LoadImage', bands=3)
    own = dict(mean=[900.0, 800.0, 700.0], std=[5.0, 6.0, 7.0], bgr_to_rgb=False)
    cfg.model.data_preprocessor.update(own)
    preprocessor = swap(cfg, 'timm/test_resnet')[0].model.data_preprocessor
    assert {key: preprocessor[key] for key in own} == own


@pytest.mark.parametrize(('old', 'new'), [(0.0, 0.0), (0.3, 0.1)])
def test_a_recipe_that_turned_drop_path_off_keeps_it_off(demos, old, new):
    cfg = read_config(str(demos['cls'].config))
    cfg.model.backbone.drop_path_rate = old
    swapped, changes = swap(cfg, 'timm/test_resnet')
    assert swapped.model.backbone.drop_path_rate == new
    assert changes[0].count('(a pooled vector)') == 2


def test_a_model_without_our_strides_is_refused_and_nothing_is_written(demos):
    message = cli_error(
        'swap', demos['seg'].config, '--backbone', 'timm/test_vit', '--out', 'new.py'
    )
    assert 'timm/test_vit' in message and 'strides [16]' in message
    assert not list(Path().iterdir())
