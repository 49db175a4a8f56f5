"""Batched assignment and sampling, against mmdet's assigner and sampler."""

import pytest
import torch
from mmdet.models.task_modules import MaxIoUAssigner, RandomSampler
from mmdet.registry import TASK_UTILS
from mmengine.structures import InstanceData

from rdnet_mm.models import targets
from tests.models.detection import SHAPES, data_samples, random_boxes

pytestmark = pytest.mark.stack

RULES = [
    dict(pos_iou_thr=0.7, neg_iou_thr=0.3, min_pos_iou=0.3),
    dict(pos_iou_thr=0.5, neg_iou_thr=0.5, match_low_quality=False),
    dict(pos_iou_thr=0.5, neg_iou_thr=(0.1, 0.4), min_pos_iou=0.0),
    dict(pos_iou_thr=0.5, neg_iou_thr=0.4, min_pos_iou=0.2, ignore_iof_thr=0.5),
    dict(pos_iou_thr=0.5, neg_iou_thr=0.4, ignore_iof_thr=0.3, ignore_wrt_candidates=False),
]


def assigner_of(**rule):
    return MaxIoUAssigner(**rule, iou_calculator=dict(type=TASK_UTILS.get('BboxOverlaps2D')))


@pytest.mark.parametrize('rule', RULES)
@pytest.mark.parametrize('counts', [(5, 0, 37), (0, 0, 0)])
@pytest.mark.parametrize('grid', [None, 8], ids=['distinct', 'tied'])
def test_matches_equal_stock(rule, counts, grid, device, monkeypatch):
    monkeypatch.setattr('rdnet_mm.ops.detection.matching.CHUNK_PAIRS', 3 * 701)
    samples, assigner = data_samples(counts, device), assigner_of(**rule)
    boxes = torch.stack([random_boxes(701, shape) for shape in SHAPES]).to(device)
    if grid:  # equal IoUs, IoUs right on a threshold, and boxes with no area
        for tensor in boxes, *(sample.gt_instances.bboxes for sample in samples):
            tensor.div_(grid).round_().mul_(grid)
    usable = (torch.rand(3, 701) < 0.8).to(device)
    expected = torch.full_like(usable, -1, dtype=torch.long)
    for row, own, flags, sample in zip(expected, boxes, usable, samples, strict=True):
        result = assigner.assign(
            InstanceData(priors=own[flags]), sample.gt_instances, sample.ignored_instances
        )
        row[flags] = result.gt_inds
    assert targets.can_batch(assigner, RandomSampler(1, 1))
    assert torch.equal(targets.Truth(samples).match(assigner, boxes, usable), expected)


def test_thousands_of_objects_are_compared_a_few_at_a_time():
    samples, boxes = data_samples((3000, 0, 0), 'cpu', polygons=True), random_boxes(6000, SHAPES[0])
    usable = torch.ones(3, 6000, dtype=torch.bool)
    with torch.profiler.profile(profile_memory=True) as profile:
        targets.Truth(samples).match(assigner_of(**RULES[0]), boxes.expand(3, -1, -1), usable)
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest < 3000 * 6000 * 4 / 2  # half of one table of IoUs, of which mmdet holds nine


@pytest.mark.parametrize(
    ('objects', 'background', 'ratio', 'expected'),
    [
        (20, 50, -1, (4, 12)),
        (2, 50, -1, (2, 14)),
        (0, 50, -1, (0, 16)),
        (20, 3, -1, (4, 3)),
        (0, 0, -1, (0, 0)),
        (3, 50, 1.5, (3, 4)),
        (0, 50, 3, (0, 3)),
    ],
)
def test_a_sample_has_the_stock_counts_and_is_uniform(objects, background, ratio, expected, device):
    row = torch.tensor([2] * objects + [0] * background + [-1] * 5)[
        torch.randperm(objects + background + 5)
    ]
    draws, sampler = 4000, RandomSampler(16, 0.25, ratio)
    index, matches = (x.cpu() for x in targets.sample(sampler, row.repeat(draws, 1).to(device)))
    taken = matches != -1
    assert torch.equal(matches[taken], row[index][taken])
    times = torch.zeros(draws, len(row)).scatter_add_(1, index, taken.float())
    assert times.max() <= 1
    for kind, count in zip((2, 0), expected, strict=True):
        own = times[:, row == kind]
        assert (own.sum(dim=1) == count).all()
        chance = count / max(own.shape[1], 1)
        assert (
            (own.mean(dim=0) - chance).abs() <= 4.5 * (chance * (1 - chance) / draws) ** 0.5
        ).all()
