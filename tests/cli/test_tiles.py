"""Large images: tiles in validation, `test` and `predict`, and masks that stay small."""

import json
import logging
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.mask import decode

from rdnet_mm.data import run_lengths
from rdnet_mm.engine.predictor import Predictor
from rdnet_mm.tasks import task_named
from tests.helpers import cli, cli_error
from tests.oracle import Oracle, logged, save

pytestmark = pytest.mark.stack
TILES = dict(crop_size=(48, 64), stride=(32, 44))
DATA = dict(counts=dict(train=1, val=1, test=2), sizes=[(130, 170), (124, 171)])


def crowd(rng, height, width):
    """Over 100 small objects, and one that is larger than a tile."""
    places = [(x, y) for x in range(2, 158, 12) for y in range(60, 116, 7)]
    return [(0, 9, 3, 150, 52), *((int(rng.integers(3)), x, y, 10, 5) for x, y in places)]


def tiled_detector(masks=False):
    oracle = Oracle.on('CocoFileDataset', scene=crowd, **DATA)
    oracle.cfg.model.update(masks=masks, test_cfg=dict(rcnn=dict(max_per_img=60), tiles=TILES))
    for split in 'val', 'test':
        del oracle.cfg[f'{split}_dataloader'].dataset.pipeline[1]  # the `Resize`
        oracle.cfg[f'{split}_evaluator'].metric = ['bbox', 'segm'] if masks else 'bbox'
    return oracle


@pytest.fixture(params=['arrays', 'run lengths'])
def mask_form(request, monkeypatch):
    if request.param == 'run lengths':
        monkeypatch.setattr(run_lengths, 'DENSE_LIMIT', 0)


def test_a_perfect_detector_of_tiles_scores_perfectly_and_predicts_the_same(mask_form):
    oracle = tiled_detector(masks=True)
    assert oracle.assert_perfect('--show-dir', 'shown')['coco/segm_mAP'] == 1
    assert len(list(Path('shown').glob('*.png'))) == 2
    oracle.run('--out', 'tested.pkl')
    cli('predict', oracle.config, 'oracle.pth', 'data/images/test', '--out', 'out')
    tested = [sample['pred_instances'] for sample in pickle.loads(Path('tested.pkl').read_bytes())]
    predicted = json.loads(Path('out/results.json').read_text())
    assert len(predicted) == 2 * 105
    codes = [mask['counts'].decode() for found in tested for mask in found['masks']]
    assert [entry['segmentation']['counts'] for entry in predicted] == codes


def test_tiles_are_merged_in_validation_under_tta_and_after_a_resize():
    oracle = tiled_detector()
    oracle.assert_perfect('--tta')
    oracle.train()
    assert logged('coco/bbox_mAP')[0]['coco/bbox_mAP'] == 1
    resize = dict(type='Resize', scale_factor=2.0, interpolation='nearest')
    oracle.cfg.test_dataloader.dataset.pipeline.insert(1, resize)
    oracle.assert_perfect()


@pytest.mark.parametrize('head', ['FCNMaskHead', 'FastFCNMaskHead'])
def test_masks_pasted_as_run_lengths_are_those_that_mmdet_pastes(demos, trained, head, monkeypatch):
    det = demos['det']
    options = 'model.test_cfg.rcnn.score_thr=0', f'model.roi_head.mask_head.type={head}'
    flags = *det.args('run'), '--cfg-options', *options, '--out'
    cli('test', det.config, trained('det'), *flags, 'stock.pkl')
    monkeypatch.setattr(run_lengths, 'DENSE_LIMIT', 0)
    monkeypatch.setattr('mmdet.models.roi_heads.mask_heads.fcn_mask_head._do_paste_mask', None)
    cli('test', det.config, trained('det'), *flags, 'ours.pkl')
    stock, ours = (pickle.loads(Path(f'{name}.pkl').read_bytes()) for name in ('stock', 'ours'))
    for a, b in zip(
        *([s['pred_instances'] for s in found] for found in (stock, ours)), strict=True
    ):
        assert torch.equal(a['bboxes'], b['bboxes']) and decode(a['masks']).any()
        assert (decode(a['masks']) != decode(b['masks'])).sum() <= 1  # rounding at the threshold


@pytest.mark.parametrize('zoom', [1.0, 0.75])
def test_true_masks_as_run_lengths_give_the_same_loss(demos, trained, zoom, monkeypatch):
    options = '--cfg-options', f'test_dataloader.dataset.pipeline.1.scale_factor={zoom}'
    stock = demos['det'].test(trained('det'), *options)
    monkeypatch.setattr(run_lengths, 'DENSE_LIMIT', 0)
    assert demos['det'].test(trained('det'), *options, '--show-dir', 'shown') == stock
    assert stock['loss'] > 0


def test_a_segmentors_strips_give_the_labels_and_the_loss_of_mmsegs_slide(demos, trained):
    seg, scores = demos['seg'], []
    slide = 'model.test_cfg.crop_size=(64,48)', 'model.test_cfg.stride=(24,40)'
    for kind in 'EncoderDecoder', 'FusedEncoderDecoder':
        options = '--cfg-options', f'model.type={kind}', *slide
        scores.append(seg.test(trained('seg'), *options))
    assert scores[1] == pytest.approx(scores[0], rel=1e-4) and 'loss' in scores[0]
    stock = '--cfg-options', 'model.type=EncoderDecoder', *slide
    cli('test', seg.config, trained('seg'), *seg.args('run'), '--out', 'masks', *stock)
    cli('predict', seg.config, trained('seg'), seg.root / 'images/val', '--out', 'out', *stock)
    for path in Path('masks').iterdir():
        assert np.array_equal(Image.open(Path('out/masks', path.name)), Image.open(path))


def resizing_oracle(kind, zoom):
    """A model that was trained on 48×64 images, resized by `zoom`, and a 4×4 mosaic of one."""
    oracle = Oracle.on(
        kind, sizes=[(48, 64)], scene=lambda *_: [(0, 6, 8, 12, 10), (2, 40, 30, 8, 6)]
    )
    resize = dict(type='Resize', scale=(int(64 * zoom), int(48 * zoom)), keep_ratio=True)
    load, *_, labels, pack = oracle.cfg.test_dataloader.dataset.pipeline
    steps = [load, dict(resize, interpolation='nearest'), labels, pack]
    oracle.cfg.test_dataloader.dataset.pipeline = steps
    tile = np.array(Image.open('data/images/test/0.png'))
    save(Path('mosaic.png'), np.tile(tile, (4, 4, 1)))
    return oracle, tile


@pytest.mark.parametrize('zoom', [0.5, 1, 2])
@pytest.mark.parametrize('kind', ['MaskFolderDataset', 'CocoFileDataset'])
def test_at_the_native_scale_a_mosaic_gives_its_tiles_own_result(kind, zoom):
    oracle, tile = resizing_oracle(kind, zoom)
    (alone,) = Predictor(oracle.config, 'oracle.pth')(tile)
    predictor, seen = Predictor(oracle.config, 'oracle.pth', scale='native'), set()
    predictor.model.data_preprocessor.register_forward_hook(
        lambda module, batch, data: seen.add(tuple(data['inputs'].shape[2:]))
    )
    (mosaic,) = predictor('mosaic.png')
    assert seen == {(48 * zoom, 64 * zoom)}
    if oracle.task == 'seg':
        assert np.array_equal(mosaic.labels.pixels, np.tile(alone.labels.pixels, (4, 4)))
    else:
        shifts = np.array([[64 * x, 48 * y] * 2 for x in range(4) for y in range(4)])
        expected = (alone.labels.boxes + shifts[:, None]).reshape(-1, 4)
        assert sorted(mosaic.labels.boxes.tolist()) == sorted(expected.tolist())


def test_predict_says_what_it_does_to_an_images_size(warnings_logged):
    oracle, _ = resizing_oracle('MaskFolderDataset', 1)
    predict = 'predict', oracle.config, 'oracle.pth'
    cli(*predict, 'data/images/test', '--out', 'out')
    cli(*predict, 'mosaic.png', '--out', 'out', '--scale', 'native')
    assert not warnings_logged
    cli(*predict, 'mosaic.png', '--out', 'out')
    assert 'is 256×192, and was shrunk to 25%' in warnings_logged.pop()
    shutil.rmtree('data')
    cli(*predict, 'mosaic.png', '--out', 'out', '--scale', 2)
    assert not warnings_logged
    cli(*predict, 'mosaic.png', '--out', 'out', '--scale', 'native')
    assert 'training images is not known' in warnings_logged.pop()


def test_fit_gives_a_tiled_model_images_of_its_training_size():
    oracle = tiled_detector()
    image = np.array(Image.open('data/images/train/0.png'))
    (small,) = Predictor(oracle.config, 'oracle.pth')(image)
    (large,) = Predictor(oracle.config, 'oracle.pth', scale='fit')(image.repeat(2, 0).repeat(2, 1))
    assert sorted(large.labels.boxes.tolist()) == sorted((2 * small.labels.boxes).tolist())


def test_a_classifier_is_not_tiled():
    config = Oracle.on('ClassFolderDataset').config
    flags = '--out', 'out', '--scale', 'native'
    assert 'classifier' in cli_error('predict', config, 'oracle.pth', 'data/test', *flags)


def test_a_classifiers_input_shape_is_that_of_its_crop_or_its_resize():
    cfg = Oracle.on('ClassFolderDataset').cfg
    steps = cfg.test_dataloader.dataset.pipeline
    steps.insert(1, dict(type='Resize', scale=(64, 320)))
    assert task_named('cls').input_shape(cfg) == (320, 64)
    steps.insert(2, dict(type='CenterCrop', crop_size=48))
    assert task_named('cls').input_shape(cfg) == (48, 48)


@pytest.fixture
def warnings_logged(monkeypatch):
    said = []
    monkeypatch.setattr(logging.getLogger('rdnet_mm'), 'warning', said.append)
    return said


@pytest.mark.gpu
@pytest.mark.parametrize('task', ['seg', 'det'])
def test_tiles_on_a_gpu_are_perfect_too(task, monkeypatch):
    monkeypatch.setattr(run_lengths, 'DENSE_LIMIT', 0)
    if task == 'det':
        oracle = tiled_detector(masks=True)
    else:
        oracle = Oracle.on('MaskFolderDataset', scene=crowd, **DATA)
        oracle.cfg.model.test_cfg = dict(TILES, mode='slide')
    oracle.assert_perfect()
    (result,) = Predictor(oracle.config, 'oracle.pth')('data/images/test/0.png')
    found = result.labels.masks.any(axis=0) if task == 'det' else result.labels.pixels > 0
    assert np.array_equal(found, result.image.any(axis=2))
