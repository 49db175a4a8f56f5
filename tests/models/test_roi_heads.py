from copy import deepcopy

import pytest
import torch
from mmengine.config import ConfigDict
from mmengine.structures import InstanceData

from tests.models.detection import (
    SHAPES,
    STRIDES,
    both,
    data_samples,
    feature_maps,
    fix_sampling,
    random_boxes,
    with_gradients,
)

pytestmark = pytest.mark.stack


def extractor(size):
    layer = dict(type='RoIAlign', output_size=size, sampling_ratio=0)
    options = dict(out_channels=4, featmap_strides=STRIDES[:4], finest_scale=8)
    return dict(type='SingleRoIExtractor', roi_layer=layer, **options)


HEAD = dict(
    bbox_roi_extractor=extractor(3),
    bbox_head=dict(
        type='Shared2FCBBoxHead', in_channels=4, fc_out_channels=16, roi_feat_size=3, num_classes=3
    ),
    mask_roi_extractor=extractor(5),
    mask_head=dict(
        type='FCNMaskHead', num_convs=1, in_channels=4, conv_out_channels=4, num_classes=3
    ),
    train_cfg=dict(
        assigner=dict(type='MaxIoUAssigner', pos_iou_thr=0.4, neg_iou_thr=0.3, min_pos_iou=0.2),
        sampler=dict(type='RandomSampler', num=24, pos_fraction=0.25),
        mask_size=10,
        pos_weight=-1,
    ),
)
COVERED = {
    'plain': {},
    'weights': dict(
        train_cfg=dict(pos_weight=2.0, soft_mask_target=True, assigner=dict(ignore_iof_thr=0.4))
    ),
    'no_added_truth': dict(train_cfg=dict(sampler=dict(add_gt_as_proposals=False, neg_pos_ub=2))),
    'giou': dict(bbox_head=dict(reg_decoded_bbox=True, loss_bbox=dict(type='GIoULoss'))),
    'agnostic': dict(bbox_head=dict(reg_class_agnostic=True), mask_head=dict(class_agnostic=True)),
    'seesaw': dict(bbox_head=dict(loss_cls=dict(type='SeesawLoss', num_classes=3))),
    'boxes_only': dict(mask_roi_extractor=None, mask_head=None),
}
NOT_COVERED = {
    'sampler': dict(train_cfg=dict(sampler=dict(type='PseudoSampler'))),
    'coder': dict(bbox_head=dict(bbox_coder=dict(type='DeltaXYWHBBoxCoder', add_ctr_clamp=True))),
    'shared_extractor': dict(mask_roi_extractor=None, train_cfg=dict(mask_size=6)),
}


def heads(kind, device, changes):
    cfg = ConfigDict(deepcopy(HEAD))
    cfg.update(deepcopy(changes))
    if kind == 'Cascade':
        cfg.update(num_stages=3, stage_loss_weights=[1, 0.5, 0.25])
        cfg.train_cfg = [deepcopy(cfg.train_cfg) for _ in range(3)]
        cfg.train_cfg[2].assigner.pos_iou_thr = 0.6
    return both(f'Batched{kind}RoIHead', f'{kind}RoIHead', cfg, device)


def compare(pair, samples, proposals, device):
    """Assert equal losses and gradients, and say whether ours went the stock way."""
    maps, results, stock_way = feature_maps(4, device), [], []
    boxes = [random_boxes(*each).to(device) for each in zip(proposals, SHAPES, strict=True)]
    for head in pair:
        given = [InstanceData(bboxes=own) for own in boxes]
        losses = head.loss(maps, given, samples)
        stock_way.append('priors' in given[0])  # mmdet renames the boxes as it assigns them
        results.append(with_gradients(losses, head, maps))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    assert stock_way[1]
    return stock_way[0]


@pytest.fixture(autouse=True)
def _same_draws(monkeypatch):
    fix_sampling(monkeypatch)


@pytest.mark.parametrize('kind', ['Standard', 'Cascade'])
@pytest.mark.parametrize('name', [*COVERED, *NOT_COVERED])
def test_losses_and_gradients_equal_stock(kind, name, device):
    if (kind, name) == ('Cascade', 'sampler'):
        pytest.skip("mmdet's cascade cannot refine what this sampler gives")
    pair = heads(kind, device, {**COVERED, **NOT_COVERED}[name])
    stock_way = compare(pair, data_samples((9, 0, 2), device), (60, 30, 11), device)
    assert stock_way == (name in NOT_COVERED)


@pytest.mark.parametrize('kind', ['Standard', 'Cascade'])
@pytest.mark.parametrize(
    ('objects', 'proposals', 'polygons'),
    [
        ((3, 0, 2), (40, 40, 40), True),
        ((0, 0, 0), (40, 5, 0), False),
        ((2, 0, 1), (0, 0, 0), False),
        ((0, 0, 0), (0, 0, 0), False),
    ],
    ids=['polygons', 'no_objects', 'no_proposals', 'nothing'],
)
def test_unusual_batches_equal_stock(kind, objects, proposals, polygons, device):
    samples = data_samples(objects, device, polygons)
    assert not compare(heads(kind, device, {}), samples, proposals, device)
