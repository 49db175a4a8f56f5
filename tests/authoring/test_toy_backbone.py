"""A network and one row in the backbone table are all that `new`, `swap` and the loader need."""

import pytest
import torch
from mmengine.config import Config
from mmengine.model import BaseModule
from mmpretrain.registry import MODELS
from torch import nn

from rdnet_mm.engine.build import model_of
from rdnet_mm.errors import UserError
from rdnet_mm.models.backbones import StrictWeights
from rdnet_mm.nn import Backbone, RDNet
from rdnet_mm.weights.backbones import BACKBONES, BackboneSpec
from rdnet_mm.weights.loading import load_backbone
from tests.helpers import TINY, cli, python

WIDTHS = [8, 16, 24, 40]


class ToyNet(Backbone):
    title = 'ToyNet'

    def __init__(self, arch, out_indices=(3,), drop_path_rate=0.0, bias=True):
        pairs = zip([4, *WIDTHS], WIDTHS, strict=False)
        stages = [[nn.Conv2d(before, after, 2, 2, bias=bias)] for before, after in pairs]
        stem, strides = nn.Conv2d(3, 4, 2, 2), (4, 8, 16, 32)
        super().__init__(stem, stages, WIDTHS, strides, out_indices, -1, False, False)


@pytest.fixture(autouse=True)
def toy(monkeypatch):
    registered = type('ToyNet', (StrictWeights, ToyNet, BaseModule), {})
    monkeypatch.setitem(MODELS.module_dict, 'ToyNet', registered)
    row = BackboneSpec('nano', 'toy.pth', f'{__name__}:ToyNet', 0.05, {'seg': {'bias': False}})
    monkeypatch.setitem(BACKBONES, 'toy', row)


def test_new_sizes_the_heads_and_adds_the_options_for_the_task(demos):
    cli('new', demos['seg'].root, '--backbone', 'toy', '--out', 'new.py')
    model = Config.fromfile('new.py').model
    assert model.backbone == dict(
        type='mmpretrain.ToyNet',
        arch='nano',
        out_indices=(0, 1, 2, 3),
        drop_path_rate=0.05,
        bias=False,
        init_cfg=dict(type='Pretrained', checkpoint='toy.pth'),
    )
    assert (model.decode_head.in_channels, model.auxiliary_head.in_channels) == (WIDTHS, 24)


def test_swap_gives_a_model_that_starts_from_the_weights_in_the_table():
    cli('swap', 'mmpretrain::resnet/resnet18_8xb32_in1k.py', '--backbone', 'toy', '--out', 'new.py')
    start = ToyNet('nano').state_dict()
    torch.save(start, 'toy.pth')
    model = model_of(Config.fromfile('new.py'))
    model.init_weights()
    assert model.head.fc.in_features == 40
    torch.testing.assert_close(model.backbone.state_dict(), start, rtol=0, atol=0)


def test_the_loader_names_its_weights_in_an_error():
    torch.save(ToyNet('nano').state_dict(), 'toy.pth')
    with pytest.raises(UserError, match='these are ToyNet weights'):
        load_backbone(RDNet(TINY), 'toy.pth')


def test_help_lists_the_table(capsys):
    with pytest.raises(SystemExit):
        cli('swap', '--help')
    assert 'lcfnet_l,toy}' in capsys.readouterr().out
    python(
        'import sys; from rdnet_mm.cli import build_parser\n'
        'build_parser(); assert "torch" not in sys.modules'
    )
