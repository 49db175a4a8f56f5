import re

import pytest
import torch
from mmengine.config import Config, ConfigDict
from mmengine.registry import MODELS, init_default_scope

from rdnet_mm.engine.build import model_of
from rdnet_mm.errors import UserError
from rdnet_mm.nn import rdnet_channels
from rdnet_mm.nn.layers import GroupNorm2d, LayerNorm2d
from rdnet_mm.tasks import task_named
from tests.helpers import ROOT, TINY
from tests.weights.foreign import timm_rdnet

pytestmark = pytest.mark.stack


@pytest.mark.parametrize('scope', ['mmseg', 'mmdet', 'mmpretrain'])
@pytest.mark.parametrize('kind', ['RDNet', 'LCFNet', 'LCFResNetCIFAR'])
def test_builds_from_every_toolbox_with_layers_from_configs(scope, kind):
    init_default_scope(scope)
    cfg = dict(norm_cfg=dict(type='GN', num_groups=4), act_cfg=dict(type='SiLU'))
    with torch.device('meta'):
        kinds = {type(m) for m in MODELS.build(dict(cfg, type=f'mmpretrain.{kind}')).modules()}
    assert {GroupNorm2d, torch.nn.SiLU} <= kinds
    assert not kinds & {LayerNorm2d, torch.nn.BatchNorm2d, torch.nn.GELU}


def classifier(**options):
    init_default_scope('mmpretrain')
    pretrained = dict(type='Pretrained', checkpoint='w.pth')
    backbone = dict(type='RDNet', arch=TINY, gap_before_final_norm=True, init_cfg=pretrained)
    head = dict(type='LinearClsHead', num_classes=1000, in_channels=rdnet_channels(TINY)[-1])
    return MODELS.build(ConfigDict(type='ImageClassifier', backbone=backbone, head=head, **options))


@pytest.mark.parametrize('backbone_first', [False, True])
def test_a_parents_init_cfg_leaves_loaded_weights_alone(backbone_first):
    theirs = timm_rdnet()
    torch.save(theirs.state_dict(), 'w.pth')
    model = classifier(init_cfg=dict(type='Constant', layer='Conv2d', val=7))
    if backbone_first:
        model.backbone.init_weights()
    model.init_weights()
    assert torch.equal(model.backbone.blocks[1].mixers[0].expand.weight, expand_of(theirs))


def expand_of(theirs):
    return theirs.dense_stages[1][2].dense_block0.layers.layers[2].weight


def test_a_loaded_model_does_not_go_back_to_its_imagenet_weights():
    model, theirs = classifier(), timm_rdnet()  # there is no w.pth to go back to
    model.load_state_dict(theirs.state_dict())
    model.init_weights()
    assert torch.equal(model.backbone.blocks[1].mixers[0].expand.weight, expand_of(theirs))


def test_a_lenient_load_of_the_wrong_network_still_raises():
    with pytest.raises(UserError, match='weights of a ResNet'):
        classifier().load_state_dict(
            {'backbone.layer1.0.conv1.weight': torch.ones(1)}, strict=False
        )


def readme_config(base):
    """The README's lines for plugging in the backbone, on top of a stock config."""
    lines = re.search(
        r'```python\n(.*?custom_imports.*?)```', (ROOT / 'README.md').read_text(), re.S
    )
    return Config.fromstring(f'_base_ = {base!r}\n{lines[1]}', '.py')


def test_the_readmes_lines_train_a_stock_config():
    cfg = readme_config('mmseg::upernet/upernet_r50_4xb4-80k_ade20k-512x512.py')
    cfg.model.data_preprocessor.size = (64, 64)
    model = model_of(cfg)
    data = model.data_preprocessor(task_named('seg').random_batch(2, (64, 64), 150), True)
    model.parse_losses(model(**data, mode='loss'))[0].backward()
    assert model.backbone.title == 'RDNet-T' and model.backbone.stem.conv.weight.grad.any()

    cfg.model.pretrained = 'open-mmlab://resnet50_v1c'
    with pytest.raises(UserError, match='Set `pretrained=None`'):
        model_of(cfg)
