"""`new`, `check`, and the quick check before training."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from mmengine.config import Config
from mmseg.apis import MMSegInferencer, inference_model, init_model
from PIL import Image

from tests.helpers import cli, cli_error, read_metrics
from tests.oracle import NAMES, Oracle, logged

NO_WORKERS = [f'{split}_dataloader.num_workers=0' for split in ('train', 'val', 'test')]
ONE_STEP = (
    '--pretrained',
    'none',
    '--max-iters',
    1,
    '--work-dir',
    'run',
    '--cfg-options',
    *NO_WORKERS,
)


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob('*')}


@pytest.mark.slow
@pytest.mark.stack
@pytest.mark.parametrize(
    ('task', 'metric'), [('seg', 'mIoU'), ('det', 'coco/segm_mAP'), ('cls', 'accuracy/top1')]
)
def test_new_then_train_validates_as_test_scores(demos, task, metric, capsys):
    before = snapshot(demos[task].root)
    cli('new', demos[task].root, '--out', 'configs/new.py')
    assert '12 training images' in capsys.readouterr().out
    assert Path('configs/new.samples.png').exists()
    assert 'site-packages' not in Path('configs/new.py').read_text()
    quick = ['model.test_cfg.rpn.max_per_img=5', 'model.train_cfg.rcnn.sampler.num=16']
    quick *= task == 'det'
    cli('train', 'configs/new.py', *ONE_STEP, *quick)
    out = '--out', 'scores.json', '--out-item', 'metrics'
    cli('test', 'configs/new.py', 'run', *out, '--cfg-options', *NO_WORKERS, *quick)
    assert 'on 9 validation images' in capsys.readouterr().out
    tested, (validated,) = read_metrics('scores.json'), logged(metric)
    assert metric in tested and tested == pytest.approx({name: validated[name] for name in tested})
    assert snapshot(demos[task].root) == before


@pytest.mark.slow
@pytest.mark.realdata
@pytest.mark.parametrize(
    ('name', 'model', 'classes'),
    [
        ('camvid', 'EncoderDecoder', 12),
        ('labelme_voc', 'EncoderDecoder', 21),
        ('labelme_coco', 'MaskRCNN', 20),
        ('coco', 'MaskRCNN', 80),
        ('cifar10', 'ImageClassifier', 10),
    ],
)
def test_real_folders_are_recognised_and_clean(real_data, name, model, classes):
    cli('new', real_data / name, '--backbone', 'lcfnet_s', '--out', 'new.py')
    cfg = Config.fromfile('new.py')
    assert model in cfg.model.type and len(cfg.val_dataloader.dataset.metainfo.classes) == classes
    cli('check', 'new.py')


def test_names_and_paths_stay_text(demos):
    names = ['it\'s "{{fileDirname}}"', '{{{_base_.model}}} $x^$', '\\n {{$HOME:x}} é']
    root = Path("{{ fileBasename }} 'data'").absolute()
    shutil.copytree(demos['cls'].root / 'train', root)
    for folder, name in zip(sorted(root.iterdir()), names, strict=True):
        folder.rename(root / name)
    cli('new', root, '--out', 'new.py')
    dataset = Config.fromfile('new.py').train_dataloader.dataset
    assert dataset.metainfo.classes == sorted(names) and dataset.data_root == str(root)


def test_nothing_is_overwritten_or_written_among_the_data(demos):
    Path('mine.py').write_text('mine')
    assert 'already exists' in cli_error('new', demos['cls'].root, '--out', 'mine.py')
    assert Path('mine.py').read_text() == 'mine'
    assert 'inside the data' in cli_error(
        'new', demos['cls'].root, '--out', demos['cls'].root / 'a.py'
    )
    Path('empty').mkdir()
    assert 'not laid out' in cli_error('new', 'empty', '--out', 'new.py')


@pytest.mark.parametrize('kind', ['BaseSegDataset', 'CocoDataset', 'CustomDataset'])
def test_check_counts_the_classes_of_clean_data(kind, capsys):
    oracle = Oracle.on(kind, scene=lambda *_: [(0, 3, 5, 11, 9)])
    cli('check', oracle.config)
    out = capsys.readouterr().out
    (row,) = (line.split() for line in out.splitlines() if line.endswith(f'  {NAMES[0]}'))
    expected = dict(seg=[4 * 99, 5 * 99, 3 * 99], det=[4, 5, 3], cls=[2, 2, 1])[oracle.task]
    assert list(map(int, row[:3])) == expected
    # Every image has the same scene, so the splits overlap.
    assert 'All 12 images can be used' in out and 'equal in content to training images' in out


@pytest.fixture
def seg(demos):
    shutil.copytree(demos['seg'].root, 'data')
    return demos['seg']


def test_check_lists_every_problem_with_its_file_and_train_stops_at_once(seg, capsys):
    Path('data/images/train/0001.png').write_bytes(b'not an image')
    Path('data/masks/train/0002.png').unlink()
    Image.new('L', (96, 96), 9).save('data/masks/train/0003.png')
    Image.new('L', (48, 96)).save('data/masks/val/0004.png')
    Image.new('RGB', (96, 96), 'red').save('data/masks/val/0005.png')
    assert '5 problem(s)' in cli_error('check', seg.config, '--data-root', 'data')
    out = capsys.readouterr().out
    for problem in (
        '0001.png',
        '0002.png',
        '0003.png has the label 9',
        '48×96',
        '0005.png is in colour',
    ):
        assert problem in out
    assert 'rdnet-mm check' in seg.train_error('--data-root', 'data')


def test_a_stock_config_that_would_ignore_white_is_stopped(seg):
    for path in Path('data/masks').rglob('*.png'):
        Image.fromarray((np.array(Image.open(path)) > 0).astype(np.uint8) * 255).save(path)
    two = (f'model.{head}_head.num_classes=2' for head in ('decode', 'auxiliary'))
    assert 'only 0 and 255' in seg.train_error('--data-root', 'data', '--cfg-options', *two)


def test_a_stock_config_whose_labels_would_shift_is_stopped(demos):
    shutil.copytree(demos['cls'].root, 'data')
    shutil.rmtree('data/val/disc')
    assert 'labels shift' in demos['cls'].train_error('--data-root', 'data')


@pytest.mark.slow
def test_mmsegs_own_inference_takes_the_config():
    oracle = Oracle.from_new('seg', sizes=[(64, 64)])
    oracle.save_weights(palette=[[0, 0, 0]] * 4)
    image, truth = 'data/images/val/0.png', np.array(Image.open('data/masks/val/0.png'))
    inferencer = MMSegInferencer(oracle.config, 'oracle.pth')
    assert np.array_equal(inferencer(image)['predictions'], truth)
    sample = inference_model(init_model(oracle.config, 'oracle.pth', 'cpu'), image)
    assert np.array_equal(sample.pred_sem_seg.data[0], truth) and sample.img_shape == (64, 64)
