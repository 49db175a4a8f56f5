"""The metafile, the model zoo page and the configs tell one story."""

import re

import numpy as np
import pytest
import timm
import torch
from mmdet.apis import DetInferencer
from mmengine.config import Config
from mmengine.dataset import Compose
from mmengine.registry import init_default_scope
from mmpretrain import ImageClassificationInferencer, get_model
from mmseg.apis import MMSegInferencer
from PIL import Image
from safetensors.torch import save_file

from benchmarks.every_config import write_new
from benchmarks.two_ranks import train_on_two_ranks
from rdnet_mm.analysis.cost import macs
from rdnet_mm.engine.build import model_of, with_stock_parts
from rdnet_mm.experiments.profile import forward_pass
from rdnet_mm.tasks import task_of
from rdnet_mm.weights.backbones import BACKBONES
from rdnet_mm.weights.zoo import CONFIG_DIR, config_path, zoo
from tests.helpers import ROOT, randomise

ZOO = zoo()
# The papers' millions of parameters and GMACs.
PAPERS = {
    'upernet_rdnet_t_ade20k': (58, 961),
    'upernet_rdnet_s_ade20k': (86, 1040),
    'upernet_rdnet_b_ade20k': (127, 1187),
    'mask_rcnn_rdnet_t_1x_coco': (43, 278),
    'mask_rcnn_rdnet_s_1x_coco': (70, 354),
    'mask_rcnn_rdnet_b_1x_coco': (107, 493),
    'mask_rcnn_rdnet_t_3x_coco': (43, 278),
    'cascade_mask_rcnn_rdnet_t_3x_coco': (81, 757),
    'cascade_mask_rcnn_rdnet_s_3x_coco': (108, 832),
    'cascade_mask_rcnn_rdnet_b_3x_coco': (144, 971),
    'rdnet_t_in1k': (24, 5.0),
    'rdnet_s_in1k': (50, 8.7),
    'rdnet_b_in1k': (87, 15.4),
    'rdnet_l_in1k': (186, 34.7),
    'lcf_resnext50_in1k': (30, 5.84),
}


def test_the_metafile_lists_every_config():
    assert set(ZOO) == {path.stem for path in CONFIG_DIR.glob('*.py')}


@pytest.mark.parametrize('name', ZOO)
def test_each_config_builds_with_the_listed_cost(name):
    cfg = with_stock_parts(Config.fromfile(config_path(name)))
    with torch.device('meta'):
        model = model_of(cfg).to('meta')
    listed = ZOO[name]['Metadata']
    assert sum(p.numel() for p in model.parameters()) == listed['Parameters']
    if cfg.default_scope != 'mmdet':  # a detector needs real values to propose boxes
        assert macs(forward_pass(cfg, model, task_of(cfg).paper_shape(cfg))) == listed['FLOPs']
    if name in PAPERS:
        assert round(listed['Parameters'] / 1e6) == PAPERS[name][0]
        assert listed['FLOPs'] / 1e9 == pytest.approx(PAPERS[name][1], rel=0.02)
    backbone = cfg.model.backbone
    if backbone.get('init_cfg'):
        kind = backbone.type.removeprefix('mmpretrain.')
        table = [(spec.type, spec.arch, spec.weights) for spec in BACKBONES.values()]
        assert (kind, backbone.arch, backbone.init_cfg.checkpoint) in table


@pytest.mark.slow
@pytest.mark.parametrize(
    'name', ['mask_rcnn_rdnet_t_3x_coco', 'cascade_mask_rcnn_lcfnet_s_3x_coco']
)
def test_a_detectors_listed_macs(name):
    cfg = with_stock_parts(Config.fromfile(config_path(name)))
    shape = task_of(cfg).paper_shape(cfg)
    assert macs(forward_pass(cfg, model_of(cfg), shape)) == ZOO[name]['Metadata']['FLOPs']


def test_the_zoo_page_agrees_with_the_metafile():
    page = (ROOT / 'docs/model-zoo.md').read_text()
    rows = dict(re.findall(r'^\| `(\w+)` \| (.*) \|$', page, re.MULTILINE))
    assert set(rows) == set(ZOO)
    for name, model in ZOO.items():
        millions, giga, result, weights = rows[name].split(' | ')
        assert float(millions) == round(model['Metadata']['Parameters'] / 1e6, 2)
        assert float(giga) == round(model['Metadata']['FLOPs'] / 1e9, 2)
        assert result == (' / '.join(map(str, model['Results'][0]['Metrics'].values())) or 'none')
        assert weights.strip('`') == model.get('Weights', 'none')


@pytest.mark.slow
@pytest.mark.parametrize(
    'name',
    [
        'upernet_rdnet_t_ade20k',
        'upernet_lcfnet_s_ade20k',
        'mask_rcnn_rdnet_t_3x_coco',
        'cascade_mask_rcnn_rdnet_t_3x_coco',
        'rdnet_t_in1k',
        'lcfnet_s_in1k',
        'lcf_resnet32_cifar100',
    ],
)
def test_one_of_each_family_trains_on_two_ranks(name):
    train_on_two_ranks(name, side=64)


@pytest.mark.slow
@pytest.mark.parametrize('name', ['new:seg:lcfnet_s', 'new:boxes:rdnet_t', 'new:cls:rdnet_t'])
def test_what_new_writes_trains_on_two_ranks(name, tmp_path):
    train_on_two_ranks(write_new(name, tmp_path), side=64)


@pytest.mark.stack
def test_get_model_with_timms_weights_gives_timms_logits():
    theirs = randomise(timm.create_model('rdnet_tiny')).eval()
    save_file(theirs.state_dict(), 'model.safetensors')
    ours, x = get_model('rdnet_t_in1k', pretrained='model.safetensors'), torch.randn(2, 3, 96, 96)
    torch.testing.assert_close(ours(x), theirs(x), rtol=1e-4, atol=1e-4)


@pytest.mark.stack
@pytest.mark.parametrize(
    ('name', 'timms'),
    [
        ('rdnet_t_in1k', 'rdnet_tiny.nv_in1k'),
        ('rdnet_l_384_in1k', 'rdnet_large.nv_in1k_ft_in1k_384'),
    ],
)
def test_the_test_pipeline_gives_timms_pixels(name, timms):
    init_default_scope('mmpretrain')
    cfg = Config.fromfile(config_path(name))
    pipeline = Compose(cfg.test_dataloader.dataset.pipeline)
    with torch.device('meta'):
        settings = timm.data.resolve_model_data_config(timm.create_model(timms))
    theirs = timm.data.create_transform(**settings)
    normalise = model_of(
        Config(dict(model=cfg.data_preprocessor | dict(type='ClsDataPreprocessor')))
    )
    for size, mode in (
        ((500, 375), 'RGB'),
        ((333, 501), 'L'),
        ((97, 64), 'CMYK'),
        ((503, 499), 'RGB'),
    ):
        noise = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
        Image.fromarray(noise).convert(mode).save('image.jpg')
        ours = normalise(dict(inputs=pipeline(dict(img_path='image.jpg'))['inputs'][None]))[
            'inputs'
        ]
        torch.testing.assert_close(ours[0], theirs(Image.open('image.jpg').convert('RGB')))


@pytest.mark.slow
@pytest.mark.stack
@pytest.mark.parametrize(
    ('inferencer', 'name', 'field'),
    [
        (ImageClassificationInferencer, 'rdnet_t_in1k', 'pred_class'),
        (MMSegInferencer, 'upernet_rdnet_t_ade20k', 'predictions'),
        (DetInferencer, 'mask_rcnn_rdnet_t_3x_coco', 'predictions'),
    ],
)
def test_the_toolboxes_inferencers_know_our_names(inferencer, name, field):
    torch.save(model_of(Config.fromfile(config_path(name))).state_dict(), 'w.pth')
    Image.new('RGB', (400, 8) if inferencer is DetInferencer else (64, 64)).save('image.png')
    result = inferencer(name, 'w.pth')('image.png')
    assert field in (result[0] if isinstance(result, list) else result)
