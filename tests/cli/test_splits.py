"""`test` scores the images and the weights that it was asked for, and says which."""

import re
import shutil
from pathlib import Path

import pytest
from mmengine.config import Config

from tests.helpers import cli_error, log_of
from tests.oracle import COUNTS, TASK_OF, Oracle, edit_json, write_data

pytestmark = pytest.mark.stack


def scored(oracle, capsys, *flags):
    """The words for the images of a perfect score."""
    capsys.readouterr()
    oracle.assert_perfect(*flags)
    return re.search('Scored oracle.pth on (.*)', capsys.readouterr().out)[1]


@pytest.mark.parametrize('kind', TASK_OF)
def test_split_chooses_the_images(kind, capsys):
    oracle = Oracle.on(kind)
    assert re.match('3 test images .*test', scored(oracle, capsys))
    assert re.match('5 validation images .*val', scored(oracle, capsys, '--split', 'val'))
    assert scored(oracle, capsys, '--split', 'all').startswith(f'{sum(COUNTS.values())} images')


@pytest.mark.slow
@pytest.mark.parametrize('task', ['seg', 'det', 'cls'])
def test_new_gives_a_folders_test_split_to_test(task, capsys):
    oracle = Oracle.from_new(task, sizes=[(64, 64)])
    assert 'Test: 3 images' in capsys.readouterr().out
    assert Path('new.py').read_text().count(str(Path('data').absolute())) == 1
    if task == 'det':  # `new` enlarges the images, which blurs the oracle's edges
        oracle.cfg.test_dataloader.dataset.pipeline[1].scale = 64, 64
    assert scored(oracle, capsys).startswith('3 test images')
    assert scored(oracle, capsys, '--tta').startswith('3 test images')


@pytest.mark.parametrize('kind', ['MaskFolderDataset', 'ClassFolderDataset'])
def test_a_config_that_tests_on_validation_says_so_and_can_find_the_test_split(kind, capsys):
    oracle = Oracle.on(kind)
    oracle.cfg.test_dataloader.dataset.split = 'val'
    assert scored(oracle, capsys).startswith('5 validation images (the val split of data)')
    assert scored(oracle, capsys, '--split', 'test').startswith('3 test images')


def test_a_test_split_is_never_made_up():
    oracle = Oracle.on('MaskFolderDataset', counts=dict(train=4, val=2))
    oracle.cfg.test_dataloader.dataset.split = 'val'
    assert 'has no labelled test split' in oracle.error('--split', 'test')
    oracle = Oracle.on('CocoDataset')
    oracle.cfg.test_dataloader = oracle.cfg.val_dataloader
    assert 'no test split' in oracle.error('--split', 'test')


@pytest.mark.parametrize('kind', ['MaskFolderDataset', 'CocoFileDataset', 'ClassFolderDataset'])
def test_a_drawn_fifth_of_fresh_data_is_named_and_all_scores_it_all(kind, capsys):
    oracle = Oracle.on(kind)
    write_data(oracle.task, Path('fresh'), counts=dict(new=15))
    for dataset, split in zip(oracle.datasets(), ('train', 'val', 'val'), strict=True):
        dataset.split = split
        if oracle.task == 'det':
            dataset.update(ann_file='new.json', data_prefix=dict(img='images/new'))
    said = scored(oracle, capsys, '--data-root', 'fresh')
    assert said.startswith('3 validation images (the fifth of fresh') and '--split all' in said
    assert scored(oracle, capsys, '--data-root', 'fresh', '--split', 'all').startswith('15 ')


def test_a_path_stands_once(capsys):
    oracle = Oracle.on('CocoDataset')
    moved = 'ann_file=val.json', 'data_prefix.img=images/val'
    options = [f'test_dataloader.dataset.{setting}' for setting in moved]
    assert 'val.json' in scored(oracle, capsys, '--cfg-options', *options)
    refusal = oracle.error('--cfg-options', 'test_evaluator.ann_file=data/val.json')
    assert 'test_dataloader.dataset.ann_file' in refusal

    shutil.copytree('data', 'moved')
    edit_json('data/test.json', lambda coco: coco['annotations'].clear())
    assert 'moved/test.json' in scored(oracle, capsys, '--cfg-options', 'data_root=moved')


def test_the_evaluators_file_labels_a_bare_list_of_images():
    oracle = Oracle.on('CocoDataset')
    shutil.copy('data/test.json', 'data/listed.json')
    edit_json('data/listed.json', lambda coco: coco.pop('annotations'))
    oracle.cfg.test_dataloader.dataset.ann_file = 'listed.json'
    oracle.assert_perfect()


def test_a_work_folder_names_the_file_that_it_stands_for_and_the_best():
    oracle = Oracle.on('ClassFolderDataset')
    oracle.cfg.default_hooks.checkpoint.update(save_best='accuracy/top1')
    oracle.train()
    oracle.assert_perfect(checkpoint='run')
    log = log_of('tested')
    assert 'Scored run/iter_2.pth on' in log
    assert 'The best one is run/best_accuracy_top1_iter_1.pth' in log


@pytest.mark.slow
def test_new_keeps_and_scores_every_object_of_a_dense_image():
    grid = [(0, x, y, 4, 4) for x in range(2, 122, 6) for y in range(2, 122, 6)]
    oracle = Oracle.from_new('det', sizes=[(128, 128)], scene=lambda *_: grid)
    oracle.assert_perfect()
    oracle.assert_perfect('--tta')
    assert Config.fromfile('new.py').model.test_cfg.rpn.max_per_img > 2 * len(grid)


def test_a_limit_that_would_drop_found_objects_is_refused_with_the_option_that_raises_it():
    grid = [(0, x, y, 4, 4) for x in range(2, 68, 6) for y in range(2, 68, 6)]
    oracle = Oracle.on('CocoDataset', sizes=[(72, 72)], scene=lambda *_: grid)
    option = 'model.test_cfg.rcnn.max_per_img=242'
    assert option in cli_error('train', oracle.config, '--work-dir', 'run')
    for flags in (), ('--tta',):
        assert option in oracle.error(*flags)
        oracle.assert_perfect(*flags, '--cfg-options', option)
