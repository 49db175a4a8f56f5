import json
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from mmengine.config import Config
from mmengine.registry import MODELS
from PIL import Image

from rdnet_mm.analysis.exported import load_exported
from rdnet_mm.engine.build import model_of, trained_model
from rdnet_mm.engine.export.graphs import GraphOptions, export_graph
from rdnet_mm.engine.predictor import Predictor
from rdnet_mm.nn import RDNet
from rdnet_mm.ops import pooling
from tests.helpers import ROOT, cli, cli_error, randomise
from tests.runtimes import RUNTIMES
from tests.weights.foreign import timm_rdnet


def export(demo, checkpoint, out, *flags):
    cli('export', demo.config, checkpoint, '--out', out, *flags)
    return Path(out)


def test_onnx_segments_from_its_metadata_alone_as_predict_does(demos, trained, capsys):
    import onnx
    import onnxruntime

    seg = demos['seg']
    export(seg, trained('seg'), 'seg.onnx')
    assert 'any batch at any size' in capsys.readouterr().out
    onnx.checker.check_model('seg.onnx')
    assert str(ROOT).encode() not in Path('seg.onnx').read_bytes()

    session = onnxruntime.InferenceSession('seg.onnx')
    assert session.get_inputs()[0].shape == ['batch', 3, 'height', 'width']
    meta = json.loads(session.get_modelmeta().custom_metadata_map['rdnet_mm'])
    Image.open(seg.root / 'images/val/0000.png').resize((150, 77)).save('image.png')
    steps = meta['preprocessing']
    pixels = (np.array(Image.open('image.png')) - steps['mean']) / steps['std']
    (logits,) = session.run(None, {'images': pixels.transpose(2, 0, 1)[None].astype('float32')})
    (expected,) = Predictor(seg.config, trained('seg'))('image.png')
    assert steps['channel_order'] == 'RGB' and meta['dataset_meta']['classes'][1] == 'disc'
    assert (logits[0].argmax(0) == expected.labels.pixels).mean() > 0.9995

    model = trained_model(Config.fromfile(seg.config), str(trained('seg'))).cpu()
    for load in RUNTIMES.values():
        run = load('seg.onnx')
        for size in (70, 99), (192, 192), (32, 40):  # 192 / 32 is the size of a pooling grid
            images = torch.randn(2, 3, *size)
            expected = model.whole_inference(images, [dict(img_shape=size)] * 2).detach()
            np.testing.assert_allclose(run(images)[0], expected, atol=1e-4)

    cli('profile', 'seg.onnx', '--shape', 64, 80, '--repeats', 1)
    assert re.search(r'Input +64×80, .*\nLatency +\d', capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.parametrize(
    ('task', 'out', 'flags', 'channels'),
    [
        ('det', 'a.onnx', ('--features',), [32] * 5),
        ('det', 'a.pt2', (), [32] * 5),
        ('cls', 'a.onnx', (), [3]),
        ('seg', 'a.pt2', (), [4]),
        ('det', 'a.pt2', ('--backbone-only',), [48, 56, 72, 64]),
    ],
)
def test_each_task_exports_at_any_size(demos, trained, task, out, flags, channels, capsys):
    path = export(demos[task], trained(task), out, *flags)
    assert ('has no boxes' in capsys.readouterr().out) == (task == 'det' and not flags)
    run, meta = load_exported(path, path.suffix)
    model = trained_model(Config.fromfile(demos[task].config), str(trained(task))).cpu()
    # A .pt2 file needs two pixels in each direction of the FPN's last map, whose stride is 64.
    images = torch.randn(5, 3, 102 if (task, out, flags) == ('det', 'a.pt2', ()) else 70, 99)
    if task == 'seg':
        expected = [model.whole_inference(images, [dict(img_shape=(70, 99))] * 5)]
    elif task == 'cls':
        expected = [model(images)]
    else:
        expected = (model.backbone if '--backbone-only' in flags else model.extract_feat)(images)
    assert meta['dynamic_size'] and [x.shape[1] for x in expected] == channels
    torch.testing.assert_close(list(run(images)), list(expected), rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_an_lcfnet_classifier_exports():
    config = ROOT / 'benchmarks/configs/lcfnet_cifar10.py'
    model, images = randomise(model_of(Config.fromfile(config))).eval(), torch.randn(4, 3, 32, 32)
    torch.save(model.state_dict(), 'w.pth')
    cli('export', config, 'w.pth', '--out', 'a.onnx')
    (logits,) = load_exported(Path('a.onnx'), '.onnx')[0](images)
    torch.testing.assert_close(logits, model(images), rtol=1e-3, atol=1e-3)


PURE_PYTHON = """
from mmcv.transforms import LoadImageFromFile, Resize
from mmseg.datasets import BaseSegDataset, PackSegInputs
from mmseg.models import EncoderDecoder, FCNHead, ResNet, SegDataPreProcessor

default_scope = None
model = dict(
    type=EncoderDecoder,
    data_preprocessor=dict(type=SegDataPreProcessor, size=(32, 32), bgr_to_rgb=True),
    backbone=dict(type=ResNet, depth=18, stem_channels=4, base_channels=4),
    decode_head=dict(type=FCNHead, in_channels=32, channels=4, num_classes=3),
    test_cfg=dict(mode='whole'),
)
steps = [dict(type=LoadImageFromFile), dict(type=Resize, scale=(32, 32)), dict(type=PackSegInputs)]
test_dataloader = dict(dataset=dict(type=BaseSegDataset, pipeline=steps))
"""


def test_a_pure_python_config_is_profiled_and_exported(capsys):
    Path('pure.py').write_text(PURE_PYTHON)
    model = MODELS.build(Config.fromfile('pure.py').model).eval()
    torch.save(model.state_dict(), 'w.pth')
    cli('profile', 'pure.py', '--repeats', 1)
    out, count = capsys.readouterr().out, sum(p.numel() for p in model.parameters())
    assert '512×2048' in out and f' {count:,}\n' in out

    cli('export', 'pure.py', 'w.pth', '--out', 'a.pt2')
    (run, meta), images = load_exported(Path('a.pt2'), '.pt2'), torch.randn(2, 3, 32, 32)
    expected = model.whole_inference(images, [dict(img_shape=(32, 32))] * 2)
    torch.testing.assert_close(run(images)[0], expected)
    defaults = dict(backend='cv2', interpolation='bilinear', keep_ratio=False)
    assert meta['preprocessing']['resize'] == [dict(type='Resize', scale=[32, 32], **defaults)]


def test_a_model_that_takes_one_size_is_exported_at_that_size(monkeypatch):
    cfg = Config.fromfile(ROOT / 'configs/demo/cls.py')
    cfg.model.backbone.out_indices, cfg.model.head.in_channels = (0,), 48
    model, images = model_of(cfg).eval(), torch.randn(2, 3, 32, 48)
    monkeypatch.setattr(RDNet, 'finish', lambda self, stage, x: x.reshape(-1, 48, 96).mean(dim=2))
    report = export_graph(cfg, model, {}, Path('a.pt2'), GraphOptions(shape=(32, 48)))
    run, meta = load_exported(Path('a.pt2'), '.pt2')
    assert 'only at a fixed size' in report and not meta['dynamic_size']
    torch.testing.assert_close(run(images)[0], model(images))


def test_an_export_that_differs_is_not_kept(demos, trained, monkeypatch):
    def wrong(path, suffix):
        run, meta = load_exported(path, suffix)
        return (lambda images: [x * 1.01 for x in run(images)]), meta

    monkeypatch.setattr('rdnet_mm.tasks.export.load_exported', wrong)
    assert 'not kept' in cli_error('export', demos['cls'].config, trained('cls'), '--out', 'a.pt2')
    assert not list(Path().glob('*a.pt2*'))


@pytest.mark.parametrize(('length', 'bins'), [(16, 6), (5, 3), (2, 6), (7, 1), (6, 6)])
def test_the_traced_pooling_equals_torchs(length, bins, monkeypatch):
    x = torch.randn(2, 3, length, length + 3)
    expected = pooling.adaptive_pool(x, (bins, bins))
    monkeypatch.setattr(pooling, 'is_tracing', lambda: True)
    torch.testing.assert_close(pooling.adaptive_pool(x, (bins, bins)), expected)


@pytest.mark.stack
def test_slim_weights_score_the_same_and_keep_the_classes(demos, trained):
    det = demos['det']
    slim = export(det, trained('det'), 'slim.safetensors')
    assert slim.stat().st_size < 0.4 * trained('det').stat().st_size
    assert det.test(slim) == det.test(trained('det'))
    assert Predictor(det.config, slim).model.dataset_meta['category_ids'] == [1, 2, 3]


@pytest.mark.stack
@pytest.mark.parametrize(('task', 'classes'), [('cls', 3), ('det', 0)])
def test_timms_layout_loads_strictly_in_timm_and_comes_back(demos, trained, task, classes):
    out = export(demos[task], trained(task), 'timm.safetensors', '--layout', 'timm')
    theirs, x = timm_rdnet(num_classes=classes), torch.randn(2, 3, 64, 64)
    theirs.load_state_dict(safetensors.torch.load_file(out))
    cfg = Config.fromfile(demos[task].config)
    if classes:
        for source in trained(task), out:
            torch.testing.assert_close(trained_model(cfg, str(source)).cpu()(x), theirs(x))
    else:
        ours = trained_model(cfg, str(trained(task))).backbone.cpu()
        torch.testing.assert_close(ours(x)[3], ours.out_norms['3'](theirs.forward_features(x)))


@pytest.mark.parametrize(
    ('out', 'flag'),
    [('a.pt2', '--half'), ('a.safetensors', '--half'), ('a.safetensors', '--features')],
)
def test_a_flag_for_another_format_is_refused(demos, out, flag):
    assert f'{flag} is for' in cli_error('export', demos['det'].config, 'w.pth', '--out', out, flag)


def test_a_missing_extra_is_named(demos, monkeypatch):
    monkeypatch.setattr('rdnet_mm.compat.packages.find_spec', lambda name: None)
    assert '".[onnx]"' in cli_error('export', demos['cls'].config, 'w.pth', '--out', 'a.onnx')
    assert '".[analysis]"' in cli_error('analyze', 'diversity', 'lcfnet_s_in1k')
