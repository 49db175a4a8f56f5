"""A mask is learned only from an outline, never from a box."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from mmdet.models.losses import CrossEntropyLoss
from mmdet.registry import MODELS

from rdnet_mm.errors import UserError
from rdnet_mm.tasks.det.mask_loss import OutlinedLoss, skip_unlabelled_masks
from tests.helpers import cli_error, weights
from tests.oracle import edit_json

pytestmark = pytest.mark.stack


@pytest.fixture
def det(demos):
    shutil.copytree(demos['det'].root, 'data')
    return demos['det']


def drop_outlines(split, which=lambda annotation: True):
    def change(coco):
        for annotation in filter(which, coco['annotations']):
            del annotation['segmentation']

    edit_json(f'data/{split}.json', change)


def test_a_mask_config_refuses_a_file_of_boxes(det, trained):
    drop_outlines('val')
    arguments = 'test', det.config, trained('det'), '--data-root', 'data'
    assert 'test_evaluator.metric=bbox' in cli_error(*arguments)
    boxes = '--cfg-options', 'test_evaluator.metric=bbox'
    of_boxes = det.test(trained('det'), '--data-root', 'data', *boxes)
    whole = det.test(trained('det'))
    assert of_boxes.pop('loss') < whole['loss']  # it lacks the masks' part
    assert of_boxes.items() <= whole.items()
    drop_outlines('train')
    assert 'no mask head' in det.train_error('--data-root', 'data', '--no-validate')


def test_objects_with_no_outline_teach_the_box_head_and_not_the_mask_head(det):
    """No disc has an outline, so the discs' mask filter keeps the value that it starts with."""
    drop_outlines('train', lambda annotation: annotation['category_id'] == 1)
    options = '--cfg-options', 'optim_wrapper.optimizer.weight_decay=0'
    flags = '--data-root', 'data', '--max-iters', 3, '--no-validate', *options
    trained = weights(det.train('run', *flags))
    assert (trained['roi_head.mask_head.conv_logits.bias'] != 0).tolist() == [False, True, True]
    assert trained['roi_head.bbox_head.fc_reg.bias'][:4].all()


def test_a_model_that_cannot_pass_over_an_object_refuses_it():
    head = MODELS.build(
        dict(
            type='mmdet.SOLOHead',
            num_classes=3,
            in_channels=8,
            feat_channels=32,
            loss_mask=dict(type='DiceLoss'),
            loss_cls=dict(type='FocalLoss'),
        )
    )
    dataset = SimpleNamespace(maskless=2, label_source=['train.json'])
    with pytest.raises(UserError, match=r'2 object\(s\) in train\.json have no outline'):
        skip_unlabelled_masks(torch.nn.ModuleDict(dict(mask_head=head)), dataset)


def test_the_loss_is_stocks_over_the_outlined_rois():
    logits, labels = torch.randn(5, 3, 4, 4), torch.randint(3, (5,))
    targets = torch.rand(5, 4, 4).round()
    targets[3:] = 0
    stock = CrossEntropyLoss(use_mask=True, loss_weight=2)
    expected = stock(logits[:3], targets[:3], labels[:3])
    torch.testing.assert_close(OutlinedLoss(stock)(logits, targets, labels), expected)
