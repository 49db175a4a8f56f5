"""`Pretrained` on the toolboxes' own backbones."""

from pathlib import Path

import pytest
import timm
import torch
import torchvision
from mmengine.config import ConfigDict
from mmengine.registry import MODELS

from rdnet_mm.engine.checkpoints.pretrained import strict_pretrained
from rdnet_mm.errors import UserError
from tests.helpers import cli_error

pytestmark = pytest.mark.stack

RESNET = dict(type='mmdet.ResNet', depth=18, stem_channels=4, base_channels=4)
BOTTLENECKS = dict(RESNET, depth=50)
CONVNEXT = dict(type='mmpretrain.ConvNeXt', arch=dict(depths=[1] * 4, channels=[8] * 4))
SWIN = dict(type='mmdet.SwinTransformer', embed_dims=8, depths=[2] * 4, num_heads=[1] * 4)
SVT = dict(type='mmseg.SVT', embed_dims=[8] * 3, num_heads=[1] * 3, depths=[1] * 3)
MAE = dict(type='mmseg.MAE', img_size=32, embed_dims=8, num_layers=1, num_heads=1, init_values=1.0)
CLASSIFIER = dict(
    type='mmpretrain.ImageClassifier',
    backbone=dict(RESNET, type='ResNet'),
    head=dict(type='LinearClsHead', in_channels=32, num_classes=5),
)


def saved(network, prefix=''):
    state = MODELS.build(ConfigDict(network)).state_dict()
    return {
        prefix + k: torch.randn_like(v) if v.is_floating_point() else v for k, v in state.items()
    }


def load(network, state, may_differ=(), **options):
    torch.save(state, 'w.pth')
    init_cfg = dict(type='Pretrained', checkpoint='w.pth', **options)
    model = MODELS.build(ConfigDict(network, init_cfg=init_cfg))
    with strict_pretrained(model, may_differ):
        model.init_weights()
    return model.state_dict()


def test_mmpretrains_convnext_does_not_train_from_timms_weights(demos):
    torch.save(timm.models.ConvNeXt(depths=(1,) * 4, dims=(8,) * 4).state_dict(), 'w.pth')
    Path('my.py').write_text(
        f'_base_ = {str(demos["cls"].config)!r}\n'
        f'model = dict(backbone=dict({CONVNEXT}, _delete_=True), head=dict(in_channels=8))\n'
        "optim_wrapper = dict(constructor='DefaultOptimWrapperConstructor')"
    )
    flags = *demos['cls'].args('run'), '--pretrained', 'w.pth', '--max-iters', 1
    assert 'w.pth does not fit model.backbone (ConvNeXt)' in cli_error('train', 'my.py', *flags)


@pytest.mark.parametrize(
    'network',
    [
        dict(
            type='mmdet.PyramidVisionTransformer', embed_dims=8, init_cfg=dict(checkpoint='w.pth')
        ),
        dict(BOTTLENECKS, type='mmdet.DetectoRS_ResNet', pretrained='w.pth'),
    ],
)
def test_the_other_ways_to_name_a_file_are_strict_too(network):
    torch.save(dict(weight=torch.ones(3)), 'w.pth')
    model = MODELS.build(ConfigDict(network))
    with pytest.raises(UserError, match='No key matches'), strict_pretrained(model):
        model.init_weights()


def test_torchvisions_resnet_loads_and_its_classifier_is_named(capsys):
    theirs = torchvision.models.resnet18().state_dict()
    loaded = load(dict(type='mmdet.ResNet', depth=18), theirs)
    torch.testing.assert_close(loaded, {k: v for k, v in theirs.items() if 'fc.' not in k})
    assert 'from w.pth; skipped: fc\n' in capsys.readouterr().out


@pytest.mark.parametrize(
    ('network', 'file', 'prefix', 'named'),
    [
        (dict(CONVNEXT, out_indices=[1, 3]), CONVNEXT, '', 'newly initialised: norm1\n'),
        (SWIN, dict(SWIN, out_indices=[3]), 'backbone.', 'initialised: norm0, norm1, norm2\n'),
        (
            dict(RESNET, num_stages=3, strides=(1, 2, 2), dilations=(1, 1, 1), out_indices=[2]),
            RESNET,
            '',
            'skipped: layer4',
        ),
        (
            dict(BOTTLENECKS, dcn=dict(type='DCN'), stage_with_dcn=(False, False, False, True)),
            BOTTLENECKS,
            '',
            'newly initialised: layer4.*.conv2.conv_offset\n',
        ),
        (
            CLASSIFIER,
            dict(CLASSIFIER, head=dict(CLASSIFIER['head'], num_classes=9)),
            '',
            'newly initialised: head.fc\n',
        ),
    ],
)
def test_expected_differences_pass_and_are_named(network, file, prefix, named, capsys):
    state = saved(file, prefix)
    loaded = {prefix + key: value for key, value in load(network, state).items()}
    shared = [key for key in loaded if key in state and not key.startswith('head.')]
    assert len(shared) > len(loaded) / 2 and all(loaded[key].equal(state[key]) for key in shared)
    assert named in capsys.readouterr().out


@pytest.mark.parametrize(
    ('network', 'file', 'problem'),
    [
        (dict(RESNET, depth=34), RESNET, 'missing: layer1.2.conv1.weight'),
        (RESNET, dict(RESNET, depth=34), 'unused: layer1.2.conv1.weight'),
        (dict(RESNET, deep_stem=True), RESNET, 'missing: stem.0.weight'),
        (dict(RESNET, in_channels=4), RESNET, 'misshapen: conv1.weight'),
        (dict(RESNET, norm_cfg=dict(type='GN', num_groups=1)), RESNET, 'missing: gn1.weight'),
        (RESNET, CLASSIFIER, 'No key matches.* the file has backbone.conv1.weight'),
        (SWIN, RESNET, 'IndexError'),  # it reads the file itself
    ],
)
def test_any_other_difference_is_an_error(network, file, problem):
    with pytest.raises(UserError, match=f'(?s)does not fit.*{problem}'):
        load(network, saved(file))


def test_a_prefix_and_an_intended_difference():
    state = saved(CLASSIFIER)
    loaded = load(dict(RESNET, in_channels=4), state, ['^conv1'], prefix='backbone')
    assert loaded['layer1.0.conv1.weight'].equal(state['backbone.layer1.0.conv1.weight'])
    with pytest.raises(UserError, match=r'encoder\. is not in the pretrained model'):
        load(RESNET, state, prefix='encoder')


@pytest.mark.parametrize('extra', [['conv1.bias'], ['conv1.bias', 'layer1.0.downsample.0.bias']])
def test_the_conv_biases_of_mmdets_caffe_files_pass_and_are_named(extra, capsys):
    state = saved(BOTTLENECKS)
    loaded = load(dict(BOTTLENECKS, style='caffe'), state | dict.fromkeys(extra, torch.zeros(4)))
    torch.testing.assert_close(loaded, state)
    assert 'skipped: conv1.bias' in capsys.readouterr().out


@pytest.mark.parametrize(
    ('network', 'lacking'),
    [
        (dict(SVT, norm_after_stage=True), ['norm_list']),
        (MAE, ['gamma_1', 'gamma_2', 'relative_position']),
    ],
)
def test_mmsegs_transformers_load_files_that_lack_what_it_adds(network, lacking, capsys):
    state = {k: v for k, v in saved(network).items() if not any(name in k for name in lacking)}
    loaded = load(network, state)
    torch.testing.assert_close({key: loaded[key] for key in state}, state)
    named = capsys.readouterr().out.partition('newly initialised: ')[2]
    assert all(name in named for name in lacking)
