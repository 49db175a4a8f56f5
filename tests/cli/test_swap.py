import shutil
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from mmengine.config import Config

from benchmarks.swap_families import attempt
from benchmarks.two_ranks import RankFailed, train_on_two_ranks
from rdnet_mm.authoring.trial import without_downloads
from rdnet_mm.cfg.read import read_config
from rdnet_mm.engine.build import model_of, trained_model, with_stock_parts
from rdnet_mm.tasks import task_of
from tests.helpers import cli, cli_error, randomise

PSPNET = 'mmseg::pspnet/pspnet_r50-d8_4xb2-40k_cityscapes-512x1024.py'
CAFFE = 'mmdet::faster_rcnn/faster-rcnn_r50-caffe_fpn_1x_coco.py'


def swapped(config, *flags, out='new.py'):
    cli('swap', config, '--out', out, *flags)
    return Config.fromfile(out)


def test_a_dilated_config_keeps_its_stride_and_gets_a_suitable_recipe(capsys):
    cfg = swapped(PSPNET, '--backbone', 'rdnet_s')
    assert (cfg.model.backbone.output_stride, cfg.model.pretrained) == (8, None)
    assert (cfg.model.decode_head.in_channels, cfg.model.auxiliary_head.in_channels) == (1264, 760)
    assert cfg.model.backbone.init_cfg.checkpoint == 'hf://naver-ai/rdnet_small.nv_in1k'
    assert cfg.optim_wrapper.optimizer == dict(type='AdamW', lr=1e-4, weight_decay=0.05)
    assert cfg.param_scheduler[1].eta_min == pytest.approx(1e-6)
    text = Path('new.py').read_text()
    assert f"_base_ = '{PSPNET}'" in text and len(text.splitlines()) < 45
    assert 'ResNetV1c' in capsys.readouterr().out


@pytest.mark.stack
def test_a_caffe_config_gets_rgb_and_can_keep_its_optimizer():
    Path('mine').mkdir()
    Path('mine/old.py').write_text(
        f'_base_ = {CAFFE!r}\nload_from = "old.pth"\n'
        "keys = {'backbone.layer1': dict(lr_mult=0), 'rpn_head': dict(lr_mult=2)}\n"
        'optim_wrapper = dict(paramwise_cfg=dict(custom_keys=keys))'
    )
    swapped('mine/old.py', '--keep-optimizer', '--backbone', 'lcfnet_s', out='mine/a/new.py')
    cfg = Config.fromfile(shutil.move('mine', 'moved') + '/a/new.py')
    assert cfg.model.data_preprocessor.bgr_to_rgb and cfg.model.data_preprocessor.std[0] == 58.395
    assert cfg.model.neck.in_channels == [256, 512, 1024, 1024] and cfg.load_from is None
    assert cfg.optim_wrapper.optimizer.type == 'SGD'
    assert list(cfg.optim_wrapper.paramwise_cfg.custom_keys) == ['rpn_head']


@pytest.mark.parametrize(
    ('config', 'backbone', 'channels', 'to_rgb'),
    [
        ('resnet/resnet18_8xb32_in1k.py', 'rdnet_t', 1040, True),
        ('convnext/convnext-tiny_32xb128_in1k.py', 'lcfnet_s', 1024, True),
        ('resnet/resnet18_8xb16_cifar10.py', 'rdnet_t', 1040, False),  # its arrays are RGB already
    ],
)
def test_classifiers(config, backbone, channels, to_rgb):
    cfg = swapped(f'mmpretrain::{config}', '--backbone', backbone)
    assert (cfg.model.head.in_channels, cfg.data_preprocessor.to_rgb) == (channels, to_rgb)
    assert cfg.optim_wrapper.optimizer.lr == pytest.approx(1e-4)


def test_a_frozen_backbone_stays_frozen_and_the_old_run_is_left_alone():
    Path('old.py').write_text(
        "_base_ = 'mmpretrain::resnet/resnet18_8xb32_in1k.py'\nwork_dir = 'old'\nresume = True\n"
        'model = dict(backbone=dict(frozen_stages=4))'
    )
    cfg = swapped('old.py')
    assert (cfg.model.backbone.frozen_stages, cfg.work_dir, cfg.resume) == (4, None, False)


def test_a_shipped_config_is_not_inherited_by_path():
    cfg = swapped('upernet_rdnet_t_ade20k', '--backbone', 'lcfnet_s')
    assert "_base_ = 'mmseg::upernet/" in Path('new.py').read_text()
    assert cfg.total_batch == 16 and cfg.model.test_cfg.mode == 'slide'


@pytest.mark.parametrize(
    ('config', 'normed'),
    [
        ('retinanet/retinanet_r18_fpn_1x_coco.py', ['1', '2', '3']),  # `start_level=1`
        ('rpn/rpn_r50_fpn_1x_coco.py', ['0', '1', '2', '3']),
    ],
)
def test_only_the_outputs_that_the_neck_reads_get_a_norm(config, normed):
    model = model_of(swapped(f'mmdet::{config}'))
    sum(x.sum() for x in model.extract_feat(torch.randn(2, 3, 64, 64))).backward()
    assert [name for name, p in model.backbone.named_parameters() if p.grad is None] == []
    assert list(model.backbone.out_norms) == normed


@pytest.mark.slow
def test_the_two_rank_check_finds_a_parameter_with_no_gradient(demos):
    Path('unread.py').write_text(
        f'_base_ = {str(demos["det"].config)!r}\nmodel = dict(neck=dict(start_level=1))'
    )
    with pytest.raises(RankFailed, match='parameters that were not used in producing loss'):
        train_on_two_ranks(Path('unread.py').absolute(), side=64)


def test_a_refusal_gives_the_reason_and_writes_nothing():
    unet = 'mmseg::unet/unet-s5-d16_fcn_4xb4-40k_drive-64x64.py'
    assert 'strides' in cli_error('swap', unet, '--out', 'new.py')
    assert not list(Path().iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    'config',
    [
        'mmseg::deeplabv3plus/deeplabv3plus_r18-d8_4xb2-80k_cityscapes-512x1024.py',
        'mmseg::bisenetv1/bisenetv1_r18-d32_4xb4-160k_cityscapes-1024x1024.py',
        'mmdet::yolo/yolov3_mobilenetv2_8xb24-320-300e_coco.py',
        'mmdet::vfnet/vfnet_r50_fpn_1x_coco.py',
    ],
)
def test_a_sample_of_families_trains_on_two_ranks(config):
    assert attempt(config, 'rdnet_t') == ('works', '')


@pytest.mark.parametrize(
    ('base', 'small'),
    [
        (
            'mmseg::upernet/upernet_r18_4xb4-80k_ade20k-512x512.py',
            'decode_head=dict(channels=16), auxiliary_head=dict(channels=16)',
        ),
        (
            'mmdet::mask_rcnn/mask-rcnn_r50-caffe_fpn_1x_coco.py',
            'backbone=dict(base_channels=8), neck=dict(in_channels=[32, 64, 128, 256]), '
            'data_preprocessor=dict(std=[255] * 3), '
            'roi_head=dict(bbox_head=dict(fc_out_channels=32)), test_cfg=dict('
            'rpn=dict(max_per_img=20), rcnn=dict(score_thr=0, max_per_img=5, '
            'mask_thr_binary=-1))',
        ),
    ],
    ids=['seg', 'det'],
)
def test_keep_changes_only_the_parts_and_checkpoints_load_both_ways(base, small):
    Path('old.py').write_text(f'_base_ = {base!r}\nload_from = "old.pth"\nmodel = dict({small})')
    old, new = read_config('old.py'), swapped('old.py', '--backbone', 'keep')
    assert new.model.type.startswith('Fused') and new.runner_type == 'RecipeRunner'
    assert with_stock_parts(new).model == old.model
    assert {key: new[key] for key in old if key != 'model'} == {
        key: old[key] for key in old if key != 'model'
    }

    batch = task_of(old).random_batch(1, (64, 96), 3)
    for source, target in (old, new), (new, old):
        saved = model_of(without_downloads(source))
        saved.init_weights()
        randomise(saved).eval()
        torch.save({'state_dict': saved.state_dict()}, 'saved.pth')
        models = saved, trained_model(target, 'saved.pth')
        with torch.no_grad():
            samples = [model.test_step(deepcopy(batch))[0].to_dict() for model in models]
        expected, got = (s.get('pred_sem_seg') or s['pred_instances'] for s in samples)
        assert all(value.any() for value in expected.values())
        if 'masks' in got:  # probabilities, rounded down to steps of 1/255
            assert (got.pop('masks').int() - expected.pop('masks').int()).abs().max() <= 1
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-3)
