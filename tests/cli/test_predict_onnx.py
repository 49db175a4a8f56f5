"""`predict` with an ONNX file, and the manual's example, against `predict` with the checkpoint."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from mmengine.config import Config
from PIL import Image

import rdnet_mm
from rdnet_mm.cfg.text import render
from rdnet_mm.engine.build import model_of, trained_model
from rdnet_mm.engine.export.metadata import describe
from rdnet_mm.engine.predictor import Predictor
from rdnet_mm.errors import UserError
from tests.helpers import ROOT, cli, cli_error

pytestmark = pytest.mark.slow
PHOTO = 'photos/0000.png'
LOAD = dict(type='LoadImageFromFile')
FIT = dict(type='Resize', scale=(120, 100), keep_ratio=True)
STEPS = 'test_dataloader.dataset.pipeline'
SEG = [LOAD, FIT, dict(type='PackSegInputs')]
DET = [LOAD, FIT, dict(type='PackDetInputs')]
WINDOWS = dict(crop_size=(64, 80), stride=(40, 50))
LEVEL = dict(depth=18, stem_channels=4, base_channels=4, num_stages=1, strides=(1,), dilations=(1,))
BACKBONE = dict(type='mmseg.ResNet', out_indices=(0,), **LEVEL)


def small_segmentor(image, weights, read=LOAD, **head):
    """Its config. The random `weights` give every class a good share of `image`."""
    count = image.shape[2]
    means = dict(mean=[100 + 9 * i for i in range(count)], std=[50] * count)
    model = dict(
        type='EncoderDecoder',
        data_preprocessor=dict(type='SegDataPreProcessor', bgr_to_rgb=count == 3, **means),
        backbone=dict(BACKBONE, in_channels=count),
        decode_head=dict(type='FCNHead', in_channels=4, channels=8, num_convs=1, **head),
        test_cfg=dict(mode='whole'),
    )
    loader = dict(dataset=dict(type='BaseSegDataset', pipeline=[read, *SEG[1:]]))
    cfg = Config(dict(default_scope='mmseg', model=model, test_dataloader=loader))
    built = model_of(cfg).eval()
    inputs = built.data_preprocessor(dict(inputs=[torch.tensor(image.clip(0)).permute(2, 0, 1)]))[
        'inputs'
    ]
    with torch.no_grad():
        logits, last = built(inputs)[0].flatten(1), built.decode_head.conv_seg
        last.weight /= logits.std(1).view(-1, 1, 1, 1)
        last.bias.copy_((last.bias - logits.median(1).values) / logits.std(1))
    torch.save(built.state_dict(), weights)
    return cfg


@pytest.fixture(scope='module')
def exported(demos, trained, tmp_path_factory):
    """A function from a task and edits of its config to predictors from the checkpoint and from
    `my.onnx`. Tracing is slow, so each graph is traced once and given each config's metadata."""
    folder, graphs = tmp_path_factory.mktemp('graphs'), {}

    def both(task, edits=(), **options):
        weights = folder / 'seg.pth' if task == 'seg' else trained(task)
        if task not in graphs:
            cfg = Config.fromfile(demos[task].config)
            if task == 'seg':
                cfg = small_segmentor(np.array(Image.open(PHOTO)), weights, num_classes=3)
            if task == 'det':  # a few steps of training leave low scores, and masks near a half
                cfg.model.test_cfg.rcnn.update(score_thr=0.0, mask_thr_binary=0.49)
            (folder / f'{task}.py').write_text(render(cfg.to_dict()))
            cli('export', folder / f'{task}.py', weights, '--out', folder / f'{task}.onnx')
            graphs[task] = onnx.load(folder / f'{task}.onnx')
        cfg = Config.fromfile(folder / f'{task}.py')
        cfg.merge_from_dict(dict(edits))
        cfg.training_shape = (96, 96)
        changes = describe(cfg, trained_model(cfg, str(weights)))
        if task == 'det':
            changes['preprocessing']['pad_to_multiple_of'] = 1
        save(graphs[task], 'my.onnx', **changes)
        return Predictor(cfg, weights, **options), rdnet_mm.load('my.onnx', **options)

    return both


def save(graph, path, **changes):
    (entry,) = graph.metadata_props
    entry.value = json.dumps(json.loads(entry.value) | changes)
    onnx.save(graph, path)


@pytest.fixture
def photo(demos):
    Path('photos').mkdir()
    image = Image.open(demos['seg'].root / 'images/val/0000.png').resize((211, 137))
    image.save(PHOTO)
    return PHOTO


def manual():
    """The results of the manual's example, which may import only what the manual says."""
    (code,) = re.findall(r'```python\n(.*?)```', (ROOT / 'docs/export.md').read_text(), re.DOTALL)
    imported = set(re.findall(r'(?m)^\s*(?:from|import) (\w+)', code))
    assert imported == {'json', 'numpy', 'onnxruntime', 'PIL'}
    exec(code, names := {})
    return names['predict'](PHOTO)


def labels(predictors, image):
    return [next(predictor(image)).labels for predictor in predictors]


@pytest.mark.parametrize(
    ('edits', 'scale'),
    [
        ({'model.test_cfg': dict(mode='slide', **WINDOWS)}, None),
        ({'model.data_preprocessor.test_cfg': dict(size_divisor=64)}, None),
        ({STEPS: SEG[::2], 'model.test_cfg': dict(mode='slide', **WINDOWS)}, None),
        ({}, 'native'),
    ],
)
def test_a_segmentor(exported, photo, edits, scale):
    true, got = labels(exported('seg', edits, scale=scale, probabilities=True), photo)
    np.testing.assert_allclose(got.probabilities, true.probabilities, atol=1e-4)
    assert len(np.unique(true.pixels)) > 1 and (got.pixels == true.pixels).mean() > 0.9995
    if not scale:
        assert (manual()['pixels'] == true.pixels).mean() > 0.99


@pytest.mark.parametrize(
    ('color_type', 'shape'), [('color', (211, 137)), ('color_ignore_orientation', (137, 211))]
)
def test_exif_rotation_is_applied_only_if_training_applied_it(exported, photo, color_type, shape):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(photo).copy().save(photo, exif=exif)
    true, got = labels(
        exported('seg', {STEPS: [dict(LOAD, color_type=color_type), *SEG[1:]]}), photo
    )
    for pixels in got.pixels, manual()['pixels']:
        assert pixels.shape == shape and (pixels == true.pixels).mean() > 0.99


@pytest.mark.parametrize('edits', [{STEPS: DET}, {'model.test_cfg.tiles': WINDOWS}])
def test_a_detector(exported, photo, edits):
    true, got = labels(exported('det', edits), photo)
    assert len(true.boxes) > 5 and 0 < true.masks.mean() < 1
    np.testing.assert_array_equal(got.classes, true.classes)
    np.testing.assert_allclose(got.boxes, true.boxes, atol=0.05)
    np.testing.assert_allclose(got.scores, true.scores, atol=1e-4)
    assert (got.masks != true.masks).sum() < 0.002 * true.masks.sum()
    if STEPS in edits:
        found = manual()
        np.testing.assert_array_equal(found['classes'], true.classes)
        np.testing.assert_allclose(found['boxes'], true.boxes, atol=0.5)
        np.testing.assert_allclose(found['scores'], true.scores, atol=2e-3)
        assert (found['masks'] != true.masks).sum() < 0.02 * true.masks.sum()


def test_a_classifier(exported, photo):
    true, got = labels(exported('cls'), photo)
    np.testing.assert_allclose(got.probabilities, true.probabilities, atol=1e-5)
    shares = torch.tensor(manual()['logits']).softmax(0)
    np.testing.assert_allclose(shares, true.probabilities, atol=1e-5)
    cli('predict', 'my.onnx', 'photos', '--out', 'results')
    (entry,) = json.loads(Path('results/results.json').read_text())
    assert entry['top'][0]['class'] == ('disc', 'square', 'triangle')[true.classes[0]]


@pytest.mark.parametrize('bands', [None, 5])
def test_a_one_channel_head_and_bands_with_no_data(photo, bands):
    image = np.array(Image.open(photo))
    if bands:
        image = np.dstack([image, image[::-1, :, :2]]).astype('int16')
        image[:40, :60] = -9999
    read = dict(type='LoadImage', bands=bands, dtype='int16', no_data=[-9999], fill=[100])
    cfg = small_segmentor(image, 'w.pth', read, num_classes=2, out_channels=1, threshold=0.45)
    Path('my.py').write_text(render(cfg.to_dict()))

    cli('export', 'my.py', 'w.pth', '--out', 'my.onnx', '--shape', 78, 120)
    save(onnx.load('my.onnx'), 'my.onnx', dynamic_size=False)  # as for a model of one size
    true, got = labels([Predictor('my.py', 'w.pth'), rdnet_mm.load('my.onnx')], image)
    assert 0.1 < true.pixels.mean() < 0.9 and (got.pixels == true.pixels).mean() > 0.9995
    with pytest.raises(UserError, match='only inputs of height 78 and width 120'):
        next(rdnet_mm.load('my.onnx')(image[:, :100]))
    if not bands:
        assert (manual()['pixels'] == true.pixels).mean() > 0.99


@pytest.mark.parametrize('folder', ['format_1', 'format_2'])
def test_each_stored_format_predicts(photo, folder):
    folder = ROOT / 'tests/fixtures' / folder
    true, got = labels([rdnet_mm.load(folder / n) for n in ('checkpoint.pth', 'model.onnx')], photo)
    np.testing.assert_allclose(got.probabilities, true.probabilities, atol=1e-5)


def test_a_file_that_cannot_predict_says_why(photo):
    def error(*model):
        return cli_error('predict', *model, photo, '--out', 'results')

    fixture = ROOT / 'tests/fixtures/format_2'
    assert 'takes no config' in error(ROOT / 'configs/demo/cls.py', fixture / 'model.onnx')
    cli('export', fixture / 'model.safetensors', '--out', 'maps.onnx', '--backbone-only')
    assert 'only feature maps' in error('maps.onnx')
    Path('cut.onnx').write_bytes(Path('maps.onnx').read_bytes()[:500])
    assert 'Cannot read cut.onnx' in error('cut.onnx')

    graph = onnx.load(fixture / 'model.onnx')
    steps = json.loads(graph.metadata_props[0].value)['preprocessing']
    save(graph, 'own.onnx', preprocessing=steps | dict(resize=[dict(type='mine.Step')]))
    assert "'mine.Step' is not one of" in error('own.onnx')
    save(graph, 'new.onnx', format_version=99)
    assert 'Upgrade rdnet-mm' in error('new.onnx')
    del graph.metadata_props[:]
    onnx.save(graph, 'other.onnx')
    assert 'not a file that `rdnet-mm export` wrote' in error('other.onnx')
