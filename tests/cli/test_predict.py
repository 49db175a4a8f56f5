import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from rdnet_mm.data.shapes import CLASSES
from rdnet_mm.engine.predictor import Predictor
from tests.helpers import TASKS, cli, cli_error
from tests.oracle import Oracle, edit_json

pytestmark = pytest.mark.stack


def predict(demo, checkpoint, *inputs):
    cli('predict', demo.config, checkpoint, *inputs, '--out', 'out')


def run_test(demo, checkpoint, out):
    cli('test', demo.config, checkpoint, *demo.args('run'), '--out', out)


def results():
    return json.loads(Path('out/results.json').read_text())


def test_masks_equal_those_of_test(demos, trained):
    seg = demos['seg']
    run_test(seg, trained('seg'), 'tested')
    predict(seg, trained('seg'), seg.root / 'images/val', '--batch-size', 4)
    assert len(list(Path('out/overlays').iterdir())) == 9
    for path in Path('tested').iterdir():
        mask = Image.open(Path('out/masks', path.name))
        assert mask.mode == 'P' and np.array_equal(mask, Image.open(path))


def test_instances_equal_those_of_test_and_load_in_pycocotools(demos, trained):
    det = demos['det']
    run_test(det, trained('det'), 'tested.pkl')
    predict(det, trained('det'), det.root / 'val/*.png')
    found = COCO('out/predicted_images.json').loadRes('out/results.json')
    assert [category['name'] for category in found.loadCats([1, 2, 3])] == list(CLASSES)
    for number, sample in enumerate(pickle.loads(Path('tested.pkl').read_bytes())):
        expected, got = sample['pred_instances'], found.imgToAnns[number]
        assert got and [a['category_id'] - 1 for a in got] == expected['labels'].tolist()
        np.testing.assert_allclose([a['bbox'][:2] for a in got], expected['bboxes'][:, :2])
        counts = [a['segmentation']['counts'] for a in got]
        assert counts == [mask['counts'].decode() for mask in expected['masks']]


def test_results_score_against_the_configs_own_file(demos, trained):
    det = demos['det']
    Path('shapes').symlink_to(det.root)
    predict(det, trained('det'), 'shapes/val')
    truth = COCO(det.root / 'val.json')
    found = truth.loadRes('out/results.json').anns.values()
    assert found and all(
        a['file_name'].endswith(truth.imgs[a['image_id']]['file_name']) for a in found
    )


def test_scores_equal_those_of_test(demos, trained):
    cls = demos['cls']
    run_test(cls, trained('cls'), 'tested.pkl')
    predict(cls, trained('cls'), cls.root / 'val', '--top', 2)
    expected = {
        s['img_path']: s['pred_score'] for s in pickle.loads(Path('tested.pkl').read_bytes())
    }
    assert len(results()) == 9
    for entry in results():
        scores, labels = expected[entry['file_name']].topk(2)
        assert [top['class'] for top in entry['top']] == [CLASSES[i] for i in labels]
        np.testing.assert_allclose([top['score'] for top in entry['top']], scores, atol=1e-6)


@pytest.mark.parametrize('task', TASKS)
def test_odd_files_are_done_apart_and_a_bad_one_is_reported(demos, trained, task, capsys):
    exif = Image.Exif()
    exif[0x0112] = 6
    files = {
        'a/x.jpg': (50, 7),
        'a/x.png': (1, 1),
        'b é/x.jpg': (131, 77),
        'b é/turned.jpg': (90, 40),
    }
    for name, size in files.items():
        Path('in', name).parent.mkdir(parents=True, exist_ok=True)
        options = dict(exif=exif) if 'turned' in name else {}
        Image.effect_noise(size, 50).save(Path('in', name), **options)
    Path('in/a/broken.jpg').write_bytes(b'junk')
    assert '1 of 5' in cli_error('predict', demos[task].config, trained(task), 'in', '--out', 'out')
    assert 'broken.jpg' in capsys.readouterr().err
    assert len(list(Path('out/overlays').rglob('*.jpg'))) == 4
    index = json.loads(Path('out/predicted_images.json').read_text())['images']
    assert [(i['width'], i['height']) for i in index] == [(50, 7), (1, 1), (40, 90), (131, 77)]
    if task == 'seg':
        assert Image.open('out/masks/b é/turned.png').size == (40, 90)


def test_a_users_own_masks_are_never_overwritten(demos, trained):
    seg = demos['seg']
    shutil.copytree(seg.root, 'data')
    arguments = 'predict', seg.config, trained('seg')
    assert 'already exists' in cli_error(*arguments, 'data/images', '--out', 'data')
    for _ in range(2):  # the second run must not take the first one's results for inputs
        cli(*arguments, 'data/images/val', '--out', 'data/images/val/out')
    assert len(list(Path('data/images/val/out/masks').rglob('*.png'))) == 9
    assert 'matches none' in cli_error(*arguments, 'absent/*.jpg', '--out', 'out')


def test_from_python_the_classes_are_the_checkpoints(demos, trained):
    Path('renamed.py').write_text(
        f'_base_ = {str(demos["seg"].config)!r}\n'
        "test_dataloader = dict(dataset=dict(metainfo=dict(classes=list('abcd'))))"
    )
    predictor = Predictor('renamed.py', trained('seg'))
    (result,) = predictor(demos['seg'].root / 'images/val/0000.png')
    assert predictor.classes == ['background', *CLASSES] and result.labels.pixels.shape == (96, 96)


def test_an_image_gets_its_own_id_where_another_has_its_name():
    oracle = Oracle.on('CocoDataset')
    names = 'cam1/a.png', 'cam2/a.png', 'cam3/a.png'
    for number, name in enumerate(names):
        Path('data/images/test', name).parent.mkdir()
        Path(f'data/images/test/{number}.png').rename(f'data/images/test/{name}')

    def rename(coco):
        for image, name in zip(coco['images'], names, strict=True):
            image['file_name'] = name

    edit_json('data/test.json', rename)
    shutil.copy('data/images/test/cam2/a.png', 'a.png')
    for image, expected in ('data/images/test/cam1/a.png', 1), ('a.png', 2):
        cli('predict', oracle.config, 'oracle.pth', image, '--out', 'out')
        assert {result['image_id'] for result in results()} == {expected}
