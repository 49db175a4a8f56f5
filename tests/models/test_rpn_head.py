from copy import deepcopy

import pytest
import torch
from mmengine.config import ConfigDict
from torch.nn.utils import parametrizations, prune

from tests.helpers import relative_error
from tests.models.detection import (
    STRIDES,
    both,
    data_samples,
    feature_maps,
    totals,
    with_gradients,
)

pytestmark = pytest.mark.stack

PROPOSALS = dict(
    nms_pre=300, max_per_img=200, nms=dict(type='nms', iou_threshold=0.7), min_bbox_size=0
)
HEAD = dict(
    in_channels=8,
    feat_channels=6,
    anchor_generator=dict(type='AnchorGenerator', scales=[4], ratios=[0.5, 1, 2], strides=STRIDES),
    loss_bbox=dict(type='L1Loss'),
    train_cfg=dict(
        assigner=dict(type='MaxIoUAssigner', pos_iou_thr=0.7, neg_iou_thr=0.3, min_pos_iou=0.3),
        # More than there are anchors, so that nothing is left to chance.
        sampler=dict(type='RandomSampler', num=8000, pos_fraction=0.5, add_gt_as_proposals=False),
        allowed_border=-1,
        pos_weight=-1,
    ),
    test_cfg=PROPOSALS,
)


def heads(device, **changes):
    cfg = ConfigDict(deepcopy(HEAD))
    cfg.update(changes)
    return both('SparseRPNHead', 'RPNHead', cfg, device)


def batch(counts, device):
    return feature_maps(8, device), data_samples(counts, device, classes=1)


def assert_same_proposals(got, expected):
    """The same boxes, in order of falling score. mmdet leaves the order of equal scores open."""

    def by_place(found):
        place = found.bboxes @ found.bboxes.new_tensor([1, 7.3, 51.7, 389.1]) + found.scores
        return dict(found[place.argsort()].items())

    for ours, stock in zip(got, expected, strict=True):
        torch.testing.assert_close(ours.scores, stock.scores)
        torch.testing.assert_close(by_place(ours), by_place(stock), rtol=1e-5, atol=1e-4)


COVERED = [
    {},
    dict(train_cfg=dict(allowed_border=0, pos_weight=2.5, assigner=dict(ignore_iof_thr=0.5))),
    dict(
        loss_bbox=dict(type='SmoothL1Loss', beta=1 / 9, loss_weight=2.0),
        loss_cls=dict(type='CrossEntropyLoss', use_sigmoid=True, loss_weight=0.7),
        bbox_coder=dict(
            type='DeltaXYWHBBoxCoder', target_means=[0.1] * 4, target_stds=[0.5, 0.5, 2, 2]
        ),
        train_cfg=dict(allowed_border=9),
    ),
]
NOT_COVERED = [
    dict(num_convs=2),
    dict(reg_decoded_bbox=True, loss_bbox=dict(type='GIoULoss')),
    dict(loss_cls=dict(type='CrossEntropyLoss', use_sigmoid=False)),
    dict(train_cfg=dict(assigner=dict(gt_max_assign_all=False))),
    dict(train_cfg=dict(sampler=dict(type='PseudoSampler'))),
]


@pytest.mark.parametrize(
    ('changes', 'counts'),
    [({}, (0, 0, 0)), *((changes, (4, 0, 9)) for changes in COVERED + NOT_COVERED)],
)
def test_losses_gradients_and_proposals_equal_stock(changes, counts, device):
    (ours, stock), (maps, samples) = heads(device, **changes), batch(counts, device)
    losses, proposals = ours.loss_and_predict(maps, samples)
    stock_losses, stock_proposals = stock.loss_and_predict(maps, samples)
    assert isinstance(losses['loss_rpn_cls'], list) == (changes in NOT_COVERED)
    torch.testing.assert_close(totals(ours.loss(maps, samples)), totals(stock_losses))
    torch.testing.assert_close(
        with_gradients(losses, ours, maps), with_gradients(stock_losses, stock, maps)
    )
    assert_same_proposals(proposals, stock_proposals)


@pytest.mark.parametrize(
    'changes',
    [
        dict(nms_pre=-1, max_per_img=5000, nms=dict(iou_threshold=0.3)),
        dict(min_bbox_size=12),
        dict(min_bbox_size=-1),
        dict(min_bbox_size=500),
        dict(nms=dict(class_agnostic=True)),
    ],
)
def test_proposals_follow_the_settings(changes, device):
    (ours, stock), (maps, samples) = heads(device, test_cfg=changes), batch((1, 1, 1), device)
    outputs, metas = stock(maps), [sample.metainfo for sample in samples]
    got, expected = (h.predict_by_feat(*outputs, batch_img_metas=metas) for h in (ours, stock))
    for found in expected:
        found.labels = found.labels.long()  # mmdet's are floats where there are none
    assert_same_proposals(got, expected)


def test_anchors_follow_changing_sizes():
    ours, stock = heads('cpu')
    for height, width in (5, 9), (8, 4), (3, 3), (9, 11):
        maps = [torch.empty(1, 1, height + level, width) for level in range(5)]
        expected = stock.prior_generator.grid_priors([x.shape[2:] for x in maps], device='cpu')
        assert torch.equal(ours._anchors(maps)[0], torch.cat(expected))


def test_an_image_that_holds_no_anchor_is_refused_as_by_stock():
    anchors = dict(scales=[32])
    ours, _ = heads('cpu', anchor_generator=anchors, train_cfg=dict(allowed_border=0))
    with pytest.raises(ValueError, match='no valid anchor'):
        ours.loss(*batch((1, 1, 1), 'cpu'))


@pytest.mark.parametrize('name', ['rpn_conv', 'rpn_cls', 'rpn_reg', ''])
def test_hooks_see_the_activations_and_gradients_of_stock(name):
    (maps, samples), seen = batch((3, 1, 2), 'cpu'), []
    for head in heads('cpu'):
        outputs = []
        head.get_submodule(name).register_forward_hook(lambda *a, to=outputs: to.append(a[2]))
        loss = sum(totals(head.loss_and_predict(maps, samples)[0]).values())
        outputs = outputs if name else outputs[0][0]
        seen.append((outputs, torch.autograd.grad(loss, outputs)))
    assert len(seen[0][0]) == len(STRIDES)
    torch.testing.assert_close(*seen)


@pytest.mark.parametrize(
    'change',
    [lambda conv: prune.l1_unstructured(conv, 'weight', 0.5), parametrizations.weight_norm],
)
def test_a_pruned_or_parametrized_layer_keeps_training(change):
    (maps, samples), results = batch((3, 1, 2), 'cpu'), []
    for head in heads('cpu'):
        change(head.rpn_conv)
        optimizer = torch.optim.SGD(head.parameters(), 0.1)
        for _ in range(2):
            sum(totals(head.loss(maps, samples)).values()).backward()
            optimizer.step()
        results.append(head.state_dict())
    torch.testing.assert_close(*results)


def test_half_precision_errs_little_more_than_stock(device):
    (ours, stock), (maps, samples) = heads(device), batch((4, 0, 9), device)

    def gradients(head, half):
        with torch.autocast(device, torch.bfloat16, enabled=half):
            losses = head.loss(maps, samples)
        return torch.cat([g.flatten() for g in with_gradients(losses, head, maps)[1]])

    truth = gradients(stock, half=False)
    errors = [relative_error(gradients(head, half=True), truth) for head in (ours, stock)]
    assert errors[0] < 1.5 * errors[1]
