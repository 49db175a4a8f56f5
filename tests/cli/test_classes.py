"""Classes are matched to the checkpoint's by name, in `test`, `predict` and a resume."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.helpers import cli, cli_error, last_checkpoint
from tests.oracle import NAMES, PERFECT, TASK_OF, Oracle, edit_json, logged, reverse_ids

pytestmark = pytest.mark.stack
ROTATED = 'green', 'blue', 'red'


@pytest.mark.parametrize('kind', TASK_OF)
def test_a_checkpoint_in_another_order_scores_perfectly(kind):
    oracle = Oracle.on(kind)
    oracle.save_weights(ROTATED)
    oracle.assert_perfect()
    oracle.assert_perfect('--tta', '--split', 'all')


def test_a_class_that_the_test_folder_lacks_shifts_no_label():
    oracle = Oracle.on('CustomDataset')
    shutil.rmtree('data/test/blue')
    oracle.assert_perfect()


def rotate(oracle):
    for dataset in oracle.datasets():
        dataset.metainfo.classes = ['background'] * (oracle.task == 'seg') + list(ROTATED)
        if oracle.task == 'seg':
            dataset.mask_values = [0, 2, 3, 1]


@pytest.mark.parametrize('kind', ['MaskFolderDataset', 'CocoDataset', 'ClassFolderDataset'])
def test_a_resume_in_another_order_ends_as_the_unbroken_run_did(kind):
    oracle = Oracle.on(kind)
    oracle.train()
    rotate(oracle)
    cli('train', oracle.config, '--work-dir', 'again', '--resume', 'run/iter_1.pth')
    whole, resumed = (torch.load(last_checkpoint(d), weights_only=True) for d in ('run', 'again'))
    torch.testing.assert_close(resumed['state_dict'], whole['state_dict'], rtol=0, atol=0)
    for key in 'classes', 'category_ids':
        saved = [list(run['meta']['dataset_meta'].get(key, ())) for run in (whole, resumed)]
        assert saved[0] == saved[1]
    name, perfect = next(iter(PERFECT[oracle.task].items()))
    assert logged(name, 'again')[-1][name] == perfect
    assert oracle.task != 'det' or logged('agreement', 'again')[-1]['agreement'] == 1


def test_a_resume_in_another_order_is_refused_where_weights_go_by_position():
    oracle = Oracle.on('MaskFolderDataset')
    loss = dict(type='CrossEntropyLoss', class_weight=[1.0, 2.0, 3.0, 4.0])
    oracle.cfg.model.decode_head.loss_decode = loss
    oracle.train('--no-validate')
    rotate(oracle)
    assert 'class_weight' in cli_error('train', oracle.config, '--work-dir', 'run', '--resume')


def test_a_resume_in_another_order_is_refused_where_the_pipeline_is_to_be_replaced():
    oracle = Oracle.on('CocoDataset')
    oracle.train('--no-validate')
    rotate(oracle)
    pipeline = oracle.cfg.train_dataloader.dataset.pipeline
    switch = dict(type='PipelineSwitchHook', switch_epoch=9, switch_pipeline=pipeline)
    oracle.cfg.custom_hooks = [switch]
    message = cli_error('train', oracle.config, '--work-dir', 'run', '--resume')
    assert 'another order' in message and 'PipelineSwitchHook' in message


def test_an_unknown_class_is_refused_unless_it_was_only_renamed():
    oracle = Oracle.on('BaseSegDataset')
    oracle.cfg.test_dataloader.dataset.metainfo.classes = ['background', 'Red ', 'green', 'navy']
    assert "does not know the class 'navy'." in oracle.error()
    oracle.assert_perfect('--cfg-options', 'checkpoint_classes=config')


def test_classes_that_had_only_numbers_may_be_given_names():
    oracle = Oracle.on('BaseSegDataset')
    oracle.cfg.checkpoint_classes = list('0123')
    oracle.assert_perfect()
    oracle.cfg.test_dataloader.dataset.metainfo.classes = list('0235')
    assert "does not know the class '5'" in oracle.error()


def predicted_boxes(oracle, image, *flags):
    """{class name: box}, as `predict` writes them."""
    cli('predict', oracle.config, 'oracle.pth', image, '--out', 'out', *flags)
    categories = json.loads(Path('out/predicted_images.json').read_text())['categories']
    names = {category['id']: category['name'] for category in categories}
    results = json.loads(Path('out/results.json').read_text())
    return {(names[r['category_id']], r['category_id']): r['bbox'] for r in results}


def true_boxes(split):
    coco = json.loads(Path(f'data/{split}.json').read_text())
    names = {category['id']: category['name'] for category in coco['categories']}
    first = [a for a in coco['annotations'] if a['image_id'] == 1]
    return {(names[a['category_id']], a['category_id']): a['bbox'] for a in first}


def test_predict_gives_the_ids_of_the_file_that_lists_the_images():
    oracle = Oracle.on('CocoDataset')
    oracle.save_weights(ROTATED)
    edit_json('data/val.json', reverse_ids)
    assert predicted_boxes(oracle, 'data/images/val/0.png') == true_boxes('val')


def test_a_stock_coco_checkpoint_whose_order_is_in_doubt_must_state_it():
    """mmdet's CocoDataset trains in its file's order, and saves the names in `metainfo`'s."""
    oracle = Oracle.on('CocoDataset')
    for dataset in oracle.datasets():
        dataset.metainfo.classes = ROTATED
    oracle.save_weights(NAMES)
    checkpoint = torch.load('oracle.pth', weights_only=True)
    torch.save({**checkpoint, 'meta': dict(dataset_meta=dict(classes=ROTATED))}, 'oracle.pth')
    line = 'checkpoint_classes = ["red", "green", "blue"]'
    assert line in oracle.error()
    assert line in cli_error('predict', oracle.config, 'oracle.pth', 'data', '--out', 'out')
    oracle.cfg.checkpoint_classes = list(NAMES)
    oracle.assert_perfect()
    assert predicted_boxes(oracle, 'data/images/train/0.png') == true_boxes('train')


def test_a_checkpoint_from_joined_files_that_holds_a_list_opens():
    oracle = Oracle.on('CocoDataset')
    checkpoint = torch.load('oracle.pth', weights_only=True)
    checkpoint['meta']['dataset_meta'] = [checkpoint['meta']['dataset_meta']] * 2
    torch.save(checkpoint, 'oracle.pth')
    oracle.assert_perfect()
    assert predicted_boxes(oracle, 'data/images/test/0.png') == true_boxes('test')
    cli('export', oracle.config, 'oracle.pth', '--out', 'slim.safetensors')
    oracle.assert_perfect(checkpoint='slim.safetensors')


def test_an_order_that_was_stated_for_a_stock_checkpoint_does_not_overrule_a_later_one():
    oracle = Oracle.on('CocoDataset')
    oracle.cfg.checkpoint_classes = list(NAMES)
    oracle.save_weights(ROTATED)
    oracle.assert_perfect()
    assert predicted_boxes(oracle, 'data/images/train/0.png') == true_boxes('train')
    cli('export', oracle.config, 'oracle.pth', '--out', 'slim.safetensors')
    oracle.assert_perfect(checkpoint='slim.safetensors')


def test_names_in_another_order_than_the_folders_that_mmpretrain_sorts_are_refused():
    oracle = Oracle.on('CustomDataset')
    oracle.save_weights(NAMES)
    oracle.cfg.test_dataloader.dataset.classes = list(NAMES)
    assert "data/test/blue would be called 'red'" in oracle.error()
    oracle.cfg.test_dataloader.dataset.classes = sorted(NAMES)
    oracle.assert_perfect()
