"""A predictor that returns the truth scores perfectly, through every path."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tests.helpers import ROOT, cli_error, log_of, read_metrics, shell
from tests.label_files import WRITERS, voc_object
from tests.oracle import LOAD, NAMES, PERFECT, TASK_OF, Oracle, edit_json, logged, reverse_ids

pytestmark = pytest.mark.stack
OWN = 'MaskFolderDataset', 'CocoFileDataset', 'ClassFolderDataset'


@pytest.mark.parametrize('flags', [(), ('--tta',)], ids=['plain', 'tta'])
@pytest.mark.parametrize('kind', TASK_OF)
def test_each_data_set_scores_perfectly_in_batches_of_mixed_sizes(kind, flags):
    oracle = Oracle.on(kind)
    scores = oracle.assert_perfect(*flags)
    if oracle.task == 'cls':  # the right logit is 4, and the other two are 0
        assert scores['loss'] == pytest.approx(math.log(1 + 2 * math.exp(-4)), abs=1e-5)


def seg_loss(split):
    """The logits are (2, 0, 0, 0) on the background, and (2, 4, 0, 0) on the first class."""
    masks = [np.array(Image.open(path)).ravel() for path in Path('data/masks', split).iterdir()]
    share = (np.concatenate(masks) > 0).mean()
    on_object = math.log(1 + math.exp(-2) + 2 * math.exp(-4))
    return share * on_object + (1 - share) * math.log(1 + 3 * math.exp(-2))


@pytest.mark.parametrize('flags', [(), ('--tta',)], ids=['plain', 'tta'])
@pytest.mark.parametrize('segmentor', ['FusedEncoderDecoder', 'EncoderDecoder'])
def test_sliding_windows_score_perfectly_and_give_the_loss(segmentor, flags):
    oracle = Oracle.on('MaskFolderDataset')
    window = dict(mode='slide', crop_size=(32, 32), stride=(20, 20))
    oracle.cfg.model.update(type=segmentor, test_cfg=window)
    assert oracle.assert_perfect(*flags)['loss'] == pytest.approx(seg_loss('test'), abs=1e-5)


def test_a_configs_own_tta_may_flip_its_labels_first():
    oracle = Oracle.on('BaseSegDataset')
    flips = [dict(type='RandomFlip', prob=prob) for prob in (1.0, 0.0)]
    variants = dict(type='TestTimeAug', transforms=[flips, [dict(type='PackSegInputs')]])
    oracle.cfg.tta_pipeline = [LOAD, dict(type='LoadAnnotations'), variants]
    oracle.cfg.tta_model = dict(type='SegTTAModel')
    oracle.assert_perfect('--tta')


def test_tta_flips_boxes_back_within_a_padded_image():
    oracle = Oracle.on('CocoDataset')
    oracle.cfg.test_dataloader.dataset.pipeline.insert(2, dict(type='Pad', size=(80, 80)))
    oracle.assert_perfect('--tta')


@pytest.mark.parametrize('flags', [(), ('--tta',)], ids=['plain', 'tta'])
def test_one_output_channel(flags):
    oracle = Oracle.on('MaskFolderDataset', scene=lambda *_: [(0, 3, 5, 11, 9)])
    sigmoid = dict(type='CrossEntropyLoss', use_sigmoid=True)
    oracle.cfg.model.decode_head.update(
        num_classes=2, out_channels=1, threshold=0.5, loss_decode=sigmoid
    )
    for dataset in oracle.datasets():
        dataset.update(mask_values=[0, 1], metainfo=dict(classes=['background', 'red']))
    weights = dict(weight=torch.tensor([4.0, 0, 0]).view(1, 3, 1, 1), bias=torch.tensor([-2.0]))
    torch.save({f'decode_head.conv_seg.{key}': v for key, v in weights.items()}, 'oracle.pth')
    loss = oracle.assert_perfect(*flags)['loss']
    assert loss == pytest.approx(math.log(1 + math.exp(-2)), abs=1e-5)


def test_instance_masks():
    oracle = Oracle.on('CocoDataset')
    oracle.cfg.model.masks, oracle.cfg.test_evaluator.metric = True, ['bbox', 'segm']
    assert oracle.assert_perfect()['coco/segm_mAP'] == 1


@pytest.mark.parametrize('layout', WRITERS)
def test_each_format_scores_perfectly_from_a_moved_folder(layout):
    oracle = Oracle.on('ObjectFolderDataset', layout)
    kinds = ['bbox'] if layout == 'Pascal VOC' else ['bbox', 'segm']
    oracle.cfg.model.masks, oracle.cfg.test_evaluator.metric = True, kinds
    oracle.save_weights(NAMES[::-1])
    Path('data').rename('moved')
    scores = oracle.test('--data-root', 'moved', '--split', 'all')
    assert {scores[f'coco/{kind}_mAP'] for kind in kinds} == {1}


def test_a_missed_object_of_a_label_file_costs_its_score_unless_it_is_difficult():
    oracle = Oracle.on('ObjectFolderDataset', 'Pascal VOC', scene=lambda *_: [(0, 3, 5, 11, 9)])
    label = Path('data/labels/test/0.xml')
    text, end = label.read_text(), '</annotation>'
    for flag, expected in (0, round(76 / 101, 3)), (1, 1):  # 3 of 4 reach 76 of the 101 recalls
        unseen = voc_object('red', 30, 20, 9, 9, f'<difficult>{flag}</difficult>')
        label.write_text(text.replace(end, unseen + end))
        assert oracle.test()['coco/bbox_mAP'] == expected


def test_normalised_boxes_stop_new_check_and_train(capsys):
    oracle = Oracle.on('CocoDataset')

    def normalise(coco):
        for annotation in coco['annotations']:
            annotation['bbox'] = [value / 64 for value in annotation['bbox']]

    edit_json('data/train.json', normalise)
    new = 'new', 'data', '--backbone', 'lcfnet_s', '--out', 'new.py'
    for command in new, ('train', oracle.config, '--work-dir', 'run'):
        assert 'train.json look normalised' in cli_error(*command)
    assert (
        'train.json look normalised' in cli_error('check', oracle.config) + capsys.readouterr().out
    )


@pytest.mark.parametrize('kind', OWN)
def test_the_last_validation_logs_what_test_gives(kind):
    oracle = Oracle.on(kind)
    oracle.train()
    tested = oracle.assert_perfect('--split', 'val', checkpoint='run')
    first, last = logged(next(iter(PERFECT[oracle.task])))
    assert {name: last[name] for name in tested} == pytest.approx(tested, abs=1e-9)
    assert oracle.task == 'det' or abs(first['loss'] - last['loss']) > 1e-5


@pytest.mark.parametrize('kind', OWN)
def test_the_trial_validation_prints_no_results(kind, capsys):
    oracle = Oracle.on(kind)
    oracle.cfg.val_dataloader.batch_size = 1
    oracle.train()
    title = dict(seg='per class results', det='_copypaste', cls='Results by class')[oracle.task]
    assert log_of('run').count(title) == capsys.readouterr().out.count(title) == 2


@pytest.mark.parametrize('wrapper', ['ConcatDataset', 'mmengine.ConcatDataset'])
def test_joined_coco_files_may_have_their_own_ids(wrapper):
    oracle = Oracle.on('CocoDataset')
    edit_json('data/val.json', reverse_ids)
    train, val, test = oracle.datasets()
    oracle.cfg.train_dataloader.dataset = dict(type=wrapper, datasets=[train, val])
    oracle.train()
    assert [line['agreement'] for line in logged('agreement')] == [1, 1]
    oracle.assert_perfect(checkpoint='run')
    oracle.cfg.test_dataloader.dataset = dict(type=wrapper, datasets=[val, test])
    oracle.assert_perfect(checkpoint='run')


@pytest.mark.slow
@pytest.mark.parametrize('kind', OWN)
def test_two_ranks_score_each_image_once(kind):
    """Five images leave one rank a repeat. One wrong label makes a repeat show in the score."""
    oracle = Oracle.on(kind)
    if oracle.task == 'seg':
        Image.new('L', (56, 40)).save('data/masks/val/0.png')
    elif oracle.task == 'det':
        edit_json('data/val.json', lambda coco: coco['annotations'].pop(0))
    else:
        Image.new('RGB', (40, 40), 'blue').save('data/val/red/0.png')
    flags = '--split', 'val', '--tta'
    alone = oracle.test(*flags)
    out = '--work-dir', 'ranks', '--out', 'ranks.json', '--out-item', 'metrics'
    launcher = ROOT / 'tools/dist_test.sh'
    shell(launcher, oracle.config, 'oracle.pth', 2, *flags, *out, PYTHONPATH=ROOT)
    assert read_metrics('ranks.json') == pytest.approx(alone)
    name, perfect = next(iter(PERFECT[oracle.task].items()))
    assert 0.7 * perfect < alone[name] < perfect


def test_a_tiled_detectors_limit_is_held_against_the_objects_of_one_tile():
    grid = [(0, x, y, 2, 2) for x in range(0, 64, 4) for y in range(0, 64, 4)]
    oracle = Oracle.on('CocoFileDataset', sizes=[(64, 64)], scene=lambda *_: grid)
    oracle.cfg.model.test_cfg.tiles = dict(crop_size=(48, 48), stride=(32, 32))
    assert 'A tile has 144 objects' in oracle.error()
    oracle.cfg.model.test_cfg.tiles = dict(crop_size=(32, 32), stride=(16, 16))
    oracle.assert_perfect()
