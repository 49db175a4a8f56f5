"""The quicker forms of the toolboxes' data handling give the same results."""

import numpy as np
import pytest
import torch
from mmdet.evaluation import CocoMetric
from mmseg.datasets import RandomCrop

from rdnet_mm.cli.common import load_config
from rdnet_mm.tasks.det.metrics import CocoFileMetric
from rdnet_mm.tasks.seg.datasets import FastRandomCrop

pytestmark = pytest.mark.stack


@pytest.mark.parametrize('ratio', [0.5, 0.75, 1.0])
@pytest.mark.parametrize('ignore_index', [0, 255])
def test_the_same_crops_are_drawn(ratio, ignore_index):
    for seed in range(60):
        rng = np.random.default_rng(seed)
        patches = rng.choice([0, 1, 255], rng.integers(1, 5, 2)).astype(np.uint8)
        labels = patches.repeat(9, 0).repeat(7, 1)
        drawn = []
        for kind in RandomCrop, FastRandomCrop:
            np.random.seed(seed)
            crop = kind((12, 10), ratio, ignore_index)
            drawn.append((crop.crop_bbox(dict(img=labels, gt_seg_map=labels)), np.random.random()))
        assert drawn[0] == drawn[1]


def test_only_the_crop_differs_from_mmsegs_pipeline():
    names = 'upernet_rdnet_t_ade20k', 'mmseg::upernet/upernet_r50_4xb4-160k_ade20k-512x512.py'
    ours, stock = (load_config(name).train_dataloader.dataset.pipeline for name in names)
    fast = [dict(s, type='FastRandomCrop') if s.type == 'RandomCrop' else s for s in stock]
    assert ours == fast != stock


@pytest.mark.parametrize('shape', [(0, 5, 7), (3, 1, 9), (3, 9, 1), (4, 37, 21)])
def test_masks_get_the_same_run_lengths(demos, shape):
    count, file = shape[0], str(next(demos['det'].root.rglob('*val*.json')))
    found = dict(
        bboxes=torch.rand(count, 4),
        scores=torch.rand(count),
        labels=torch.zeros(count),
        masks=torch.rand(shape) > 0.5,
    )
    metrics = CocoMetric(file), CocoFileMetric(file)
    for metric in metrics:
        metric.process({}, [dict(img_id=1, ori_shape=shape[1:], pred_instances=found)])
    stock, ours = (metric.results[0][1]['masks'] for metric in metrics)
    assert ours == stock and len(ours) == count and torch.is_tensor(found['masks'])
