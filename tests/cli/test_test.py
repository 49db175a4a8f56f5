"""What `test` writes, and the configs that it takes. The scores are in test_oracle.py."""

import json
import pickle
import re
import shutil
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.config import Config
from mmengine.registry import DATASETS
from PIL import Image

from tests.helpers import TASKS, cli, cli_error, read_metrics, weights
from tests.oracle import NAMES, PERFECT, TASK_OF, Oracle, edit_json

pytestmark = pytest.mark.stack
KINDS = 'BaseSegDataset', 'CocoDataset', 'CustomDataset'


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob('*') if path.is_file()}


def test_out_holds_each_mask_though_their_names_repeat():
    Oracle.on('MaskFolderDataset').run('--split', 'all', '--out', 'masks')
    truths = list(Path('data/masks').rglob('*.png'))
    assert len(truths) == len(list(Path('masks').rglob('*.png'))) == 12
    for truth in truths:
        assert np.array_equal(Image.open(truth), Image.open(truth.relative_to('data')))


def test_out_holds_each_images_boxes():
    Oracle.on('CocoDataset').run('--out', 'boxes.pkl')
    found = [s['pred_instances']['bboxes'] for s in pickle.loads(Path('boxes.pkl').read_bytes())]
    truth = [a['bbox'] for a in json.loads(Path('data/test.json').read_text())['annotations']]
    expected = sorted([x, y, x + w, y + h] for x, y, w, h in truth)
    assert sorted(np.concatenate(found).tolist()) == expected


def test_out_holds_each_images_class():
    Oracle.on('ClassFolderDataset').run('--out', 'classes.pkl')
    samples = pickle.loads(Path('classes.pkl').read_bytes())
    pairs = {(Path(s['img_path']).parent.name, NAMES[s['pred_label']]) for s in samples}
    assert pairs == {(name, name) for name in NAMES}


@pytest.mark.parametrize('kind', KINDS)
def test_show_dir_draws_each_image_whatever_its_class_is_called(kind):
    oracle, name = Oracle.on(kind), '$x^$'
    if oracle.task == 'cls':
        Path('data/test/blue').rename(f'data/test/{name}')
    else:
        oracle.cfg.test_dataloader.dataset.metainfo.classes = [
            name if old == 'red' else old
            for old in oracle.cfg.test_dataloader.dataset.metainfo.classes
        ]
    if oracle.task == 'det':
        edit_json('data/test.json', lambda coco: coco['categories'][0].update(name=name))
    oracle.cfg.checkpoint_classes = 'config'
    prefix = dict(seg='Seg', det='Det', cls='')[oracle.task]
    oracle.cfg.default_hooks.visualization = dict(type=f'{prefix}VisualizationHook')
    oracle.cfg.visualizer = dict(
        type=f'{prefix}LocalVisualizer' if prefix else 'UniversalVisualizer'
    )
    oracle.run('--show-dir', 'shown', '--tta')
    pictures = [np.array(Image.open(path)) for path in Path('shown').rglob('*.png')]
    assert len(pictures) == 3
    # The images have four pure colours at most. Captions and overlays add more.
    assert all(len(np.unique(picture.reshape(-1, 3), axis=0)) > 4 for picture in pictures)
    oracle.cfg.visualizer = None
    oracle.run('--show-dir', 'some', '--interval', 2)
    assert len(list(Path('some').rglob('*.png'))) == 2


@pytest.mark.parametrize('kind', ['MaskFolderDataset', 'BaseSegDataset'])
def test_no_output_replaces_the_data(kind):
    oracle = Oracle.on(kind)
    Image.new('L', (56, 40)).save('data/masks/test/0.png')  # which the prediction would correct
    before = contents('data')
    for flags in (
        ('--out', 'data/masks/test'),
        ('--out', 'data/masks/train'),
        ('--show-dir', 'data/images/test'),
        ('--cfg-options', 'test_evaluator.output_dir=data/masks/test'),
    ):
        assert 'is an input' in oracle.error(*flags, '--overwrite')
    assert contents('data') == before and not Path('tested').exists()


@pytest.mark.parametrize('kind', TASK_OF)
def test_no_result_becomes_data(kind):
    """Masks that were predicted for unlabelled images would score 100 against themselves."""
    oracle = Oracle.on(kind)
    images = 'data/test' if oracle.task == 'cls' else 'data/images/test'
    predict = 'predict', oracle.config, 'oracle.pth', images, '--out'
    if kind.startswith('Coco'):  # its file lists the images
        cli(*predict, f'{images}/results')
    else:
        assert 'would be read as data' in cli_error(*predict, f'{images}/results')
        assert 'would be read as data' in oracle.error('--show-dir', f'{images}/shown')
    if kind.endswith('FolderDataset'):
        assert 'would be read as data' in cli_error(*predict, 'data/results')
    else:
        cli(*predict, 'data/results')
    oracle.assert_perfect()


def test_masks_and_pictures_do_not_replace_each_other():
    assert 'must differ' in Oracle.on('BaseSegDataset').error('--out', 'a', '--show-dir', './a')


def test_no_output_replaces_the_labels_or_the_weights():
    oracle = Oracle.on('CocoDataset')
    before = contents('data')
    assert 'is an input' in oracle.error('--out', 'data/train.json', '--out-item', 'metrics')
    shutil.copy('oracle.pth', 'weights.pkl')
    assert 'is an input' in cli_error('test', oracle.config, 'weights.pkl', '--out', 'weights.pkl')
    assert contents('data') == before


def test_only_its_own_unedited_results_are_replaced_without_overwrite():
    oracle = Oracle.on('ClassFolderDataset')
    oracle.assert_perfect()
    oracle.assert_perfect()
    Path('metrics.json').write_text('my notes')
    assert 'edited' in oracle.error('--out', 'metrics.json', '--out-item', 'metrics')
    assert Path('metrics.json').read_text() == 'my notes'
    oracle.assert_perfect('--overwrite')


def test_a_mask_with_a_label_past_the_classes_is_named():
    oracle = Oracle.on('BaseSegDataset', counts=dict(train=1, val=1, test=50))
    Image.new('L', (44, 48), 9).save('data/masks/test/1.png')  # not among the quick check's samples
    assert '1.png has the label 9' in oracle.error()


@pytest.mark.parametrize('kind', KINDS)
def test_mixed_precision_scores_the_oracle_perfectly(kind):
    Oracle.on(kind).assert_perfect('--amp')


@pytest.mark.slow
@pytest.mark.parametrize('task', TASKS)
def test_mixed_precision_scores_near_float32(demos, trained, task):
    every_box = ['--cfg-options', 'model.test_cfg.rcnn.score_thr=0'] * (task == 'det')
    scores = [demos[task].test(trained(task), *amp, *every_box) for amp in ([], ['--amp'])]
    name = 'coco/bbox_mAP' if task == 'det' else 'loss'
    assert scores[1][name] == pytest.approx(scores[0][name], abs=0.02)


def test_tta_uses_the_configs_own_pipeline():
    oracle = Oracle.on('BaseSegDataset')
    load, labels, pack = oracle.cfg.test_dataloader.dataset.pipeline
    swap = dict(type='mmpretrain.SwapRedAndBlue')
    flips = [dict(type='RandomFlip', prob=0.0)]
    variants = dict(type='TestTimeAug', transforms=[[swap], flips, [labels], [pack]])
    oracle.cfg.tta_pipeline = [load, variants]
    assert oracle.test('--tta')['mIoU'] == 50  # the background and green are left


def test_tta_refuses_a_mask_head(demos):
    det = demos['det']
    assert 'masks' in cli_error('test', det.config, 'any.pth', *det.args('run'), '--tta')


def test_a_config_and_its_base_may_start_with_a_byte_order_mark():
    oracle = Oracle.on('CustomDataset')
    Path('base.py').write_text(Path(oracle.config).read_text(), 'utf-8-sig')
    Path('leaf.py').write_text("_base_ = 'base.py'\n", 'utf-8-sig')
    cli('test', 'leaf.py', 'oracle.pth', '--out', 'scores.json', '--out-item', 'metrics')
    assert json.loads(Path('scores.json').read_text())['accuracy/top1'] == 100


PURE_PYTHON = """
from mmcv.transforms import LoadImageFromFile, Resize
from mmengine.dataset import DefaultSampler
from mmseg.datasets import BaseSegDataset, LoadAnnotations, PackSegInputs
from mmseg.engine import SegVisualizationHook
from mmseg.evaluation import IoUMetric
from mmseg.models import EncoderDecoder, FCNHead, SegDataPreProcessor
from mmseg.visualization import SegLocalVisualizer
from tests.oracle import Pixels

default_scope = None
model = dict(
    type=EncoderDecoder,
    data_preprocessor=dict(
        type=SegDataPreProcessor, mean=[0] * 3, std=[255] * 3, bgr_to_rgb=True, size=(64, 64)
    ),
    backbone=dict(type=Pixels),
    decode_head=dict(
        type=FCNHead, in_channels=3, channels=3, num_classes=4, num_convs=0, concat_input=False
    ),
    test_cfg=dict(mode='whole'),
)
steps = [dict(type=LoadImageFromFile), dict(type=Resize, scale_factor=1.0)]
test_dataloader = dict(
    sampler=dict(type=DefaultSampler, shuffle=False),
    dataset=dict(
        type=BaseSegDataset,
        data_root='data',
        img_suffix='.png',
        data_prefix=dict(img_path='images/test', seg_map_path='masks/test'),
        metainfo=dict(classes=('background', 'red', 'green', 'blue')),
        pipeline=steps + [dict(type=LoadAnnotations), dict(type=PackSegInputs)],
    ),
)
test_cfg = dict()
test_evaluator = dict(type=IoUMetric)
default_hooks = dict(visualization=dict(type=SegVisualizationHook))
visualizer = dict(type=SegLocalVisualizer)
"""


@pytest.fixture
def pure():
    Oracle.on('BaseSegDataset')
    Path('pure.py').write_text(PURE_PYTHON)
    return 'pure.py'


@pytest.mark.parametrize('kind', KINDS)
def test_a_pure_python_config_of_each_toolbox_trains_resumes_and_tests(kind):
    """The oracle's config, with each `type` imported as a class."""
    oracle, imports = Oracle.on(kind), {}
    toolbox, oracle.cfg.default_scope = oracle.cfg.default_scope, None
    if oracle.task == 'cls':
        oracle.cfg.model.data_preprocessor.type = 'ClsDataPreprocessor'
        oracle.cfg.model.head.loss = dict(type='CrossEntropyLoss')
    registry = import_module(f'{toolbox}.registry')
    tables = 'MODELS', 'DATASETS', 'TRANSFORMS', 'DATA_SAMPLERS', 'METRICS', 'OPTIMIZERS', 'HOOKS'

    def imported(match):
        kind = next(filter(None, (getattr(registry, table).get(match[1]) for table in tables)))
        imports[kind.__name__] = kind.__module__
        return f"'type': {kind.__name__}"

    text = re.sub(r"'type': '(\w+)'", imported, Path(oracle.config).read_text())
    header = ''.join(f'from {module} import {name}\n' for name, module in imports.items())
    Path('pure.py').write_text(header + text)
    cli('train', 'pure.py', '--work-dir', 'run', '--cfg-options', 'load_from=oracle.pth')
    cli('train', 'pure.py', '--work-dir', 'again', '--resume', 'run/iter_1.pth')
    torch.testing.assert_close(weights('again/iter_2.pth'), weights('run/iter_2.pth'))
    cli('test', 'run/pure.py', 'again', '--tta', '--out', 'scores.json', '--out-item', 'metrics')
    assert PERFECT[oracle.task].items() <= read_metrics('scores.json').items()


def test_a_pure_python_config_is_tested_checked_and_predicts(pure, capsys):
    out = '--out', 'scores.json', '--out-item', 'metrics'
    cli('test', pure, 'oracle.pth', '--tta', '--show-dir', 'shown', *out)
    assert json.loads(Path('scores.json').read_text())['mIoU'] == 100
    assert len(list(Path('shown').rglob('*.png'))) == 3
    cli('predict', pure, 'oracle.pth', 'data/images/test', '--out', 'out')
    assert np.array_equal(Image.open('out/masks/1.png'), Image.open('data/masks/test/1.png'))
    cli('check', pure)
    assert 'Pixels by class' in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < '2.6', reason='graphs need torch 2.6')
def test_a_pure_python_config_is_exported_profiled_and_swapped(pure, capsys):
    import onnxruntime

    cli('export', pure, 'oracle.pth', '--out', 'model.onnx')
    pixels = np.array(Image.open('data/images/test/0.png'), 'f4').transpose(2, 0, 1)[None] / 255
    (logits,) = onnxruntime.InferenceSession('model.onnx').run(None, {'images': pixels})
    assert np.array_equal(logits[0].argmax(0), Image.open('data/masks/test/0.png'))
    cli('profile', pure)
    assert re.search(r'Parameters +16\n', capsys.readouterr().out)

    text = PURE_PYTHON.replace('type=Pixels', 'type=ResNet, depth=18')
    text = text.replace('in_channels=3', 'in_channels=512').replace('num_convs=0', 'num_convs=1')
    Path('resnet.py').write_text(f'from mmseg.models import ResNet\n{text}')
    cli('swap', 'resnet.py', '--backbone', 'lcfnet_s', '--out', 'swapped.py')
    swapped = Config.fromfile('swapped.py')
    assert 'LCFNet' in swapped.model.backbone.type
    assert len(DATASETS.build(swapped.test_dataloader.dataset)) == 3
