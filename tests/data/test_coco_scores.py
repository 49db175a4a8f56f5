"""COCO's protocol is pycocotools' own, and holds for images with more objects than COCO's."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from mmdet.registry import METRICS
from mmengine.registry import init_default_scope

pytestmark = pytest.mark.stack
CLASSES = ('a', 'b', 'c')
SIDE = 200


def write_truth(images):
    """`images` has (label, x, y, w, h, iscrowd) for each object."""
    rows = [(number, *row) for number, objects in enumerate(images) for row in objects]
    annotations = [
        dict(
            id=i,
            image_id=image,
            category_id=label + 1,
            bbox=[x, y, w, h],
            segmentation=[[x, y, x + w, y, x + w, y + h, x, y + h]],
            area=w * h,
            iscrowd=crowd,
        )
        for i, (image, label, x, y, w, h, crowd) in enumerate(rows, start=1)
    ]
    coco = dict(
        info={},
        images=[dict(id=i, file_name='', width=SIDE, height=SIDE) for i in range(len(images))],
        categories=[dict(id=i, name=name) for i, name in enumerate(CLASSES, start=1)],
        annotations=annotations,
    )
    Path('truth.json').write_text(json.dumps(coco))


def score(kind, images, scores=None, **options):
    """`images` has (label, x, y, w, h) for each detection."""
    init_default_scope('mmdet')
    metric = METRICS.build(dict(type=kind, ann_file='truth.json', **options))
    metric.dataset_meta = dict(classes=CLASSES)
    for number, rows in enumerate(map(torch.tensor, images)):
        boxes = torch.cat([rows[:, 1:3], rows[:, 1:3] + rows[:, 3:5]], dim=1)
        found = dict(labels=rows[:, 0], bboxes=boxes.float(), scores=torch.ones(len(rows)))
        if scores:
            found['scores'] = scores[number]
        if 'segm' in options.get('metric', ()):
            found['masks'] = torch.zeros(len(rows), SIDE, SIDE, dtype=torch.bool)
            for mask, (left, top, right, bottom) in zip(found['masks'], boxes, strict=True):
                mask[top:bottom, left:right] = True
        metric.process({}, [dict(img_id=number, ori_shape=(SIDE, SIDE), pred_instances=found)])
    return metric.evaluate(len(images))


ITEMS = ['mAP', 'mAP_50', 'mAP_75', 'mAP_s', 'mAP_m', 'mAP_l', 'AR@100', 'AR@300', 'AR_m@1000']


@pytest.mark.parametrize(
    'options',
    [
        dict(metric=['bbox', 'segm'], metric_items=ITEMS, classwise=True),
        dict(metric=['bbox'], iou_thrs=np.array([0.1, 0.5, 0.75, 1.0])),
        dict(metric=['proposal']),
    ],
)
def test_cocos_protocol_gives_mmdets_figures(options):
    """With crowds, ties, repeats, all sizes, and more than 100 detections of a class."""
    rng = np.random.default_rng(0)
    low, high = (0, 0, 0, 8, 8), (3, 70, 70, 125, 125)
    truth = [np.c_[rng.integers(low, high, (20, 5)), rng.random(20) < 0.1] for _ in range(3)]
    write_truth([objects.tolist() for objects in truth])
    noise = [rng.integers(0, (1, 4, 4, 6, 6), (380, 5)) for _ in truth]
    found = [
        (objects[:, :5].repeat(19, 0) + n).tolist() for objects, n in zip(truth, noise, strict=True)
    ]
    scores = [torch.rand(380).round(decimals=2) for _ in truth]
    expected = score('CocoMetric', found, scores, **options)
    assert any(0.05 < value < 0.95 for value in expected.values())
    assert score('CocoFileMetric', found, scores, **options) == expected


@pytest.mark.parametrize('step', [13, 4])
def test_every_object_of_a_dense_image_counts(step):
    """225 objects, and 2,500."""
    places = range(0, SIDE - SIDE % step, step)
    objects = [(0, x, y, 3, 3, 0) for x in places for y in places]
    write_truth([objects])
    assert score('CocoFileMetric', [objects])['coco/bbox_mAP'] == 1
    # AP is the mean precision at the recalls 0, 0.01, …, 1, of which 0.8 reaches 81.
    found = objects[: len(objects) * 4 // 5]
    assert score('CocoFileMetric', [found])['coco/bbox_mAP'] == pytest.approx(81 / 101, abs=1e-3)


def test_an_object_with_no_outline_counts_for_its_box_alone():
    objects = [(0, 10, 10, 50, 50, 0), (0, 100, 100, 40, 40, 0)]
    write_truth([objects])
    coco = json.loads(Path('truth.json').read_text())
    coco['annotations'][0]['segmentation'] = []
    Path('truth.json').write_text(json.dumps(coco))
    both = dict(metric=['bbox', 'segm'])
    missed = score('CocoFileMetric', [objects[1:]], **both)
    assert (missed['coco/bbox_mAP'], missed['coco/segm_mAP']) == (round(51 / 101, 3), 1)
    loose = score('CocoFileMetric', [[(0, 10, 10, 50, 35), objects[1][:5]]], **both)
    assert loose['coco/segm_mAP'] == 1


def test_a_heads_spare_outputs_are_passed_over():
    write_truth([[(0, 10, 10, 50, 50, 0)]])
    found = [[(7, 90, 90, 20, 20), (0, 10, 10, 50, 50)]]
    scores = score('CocoFileMetric', found, metric=['bbox', 'segm'])
    assert scores['coco/bbox_mAP'] == scores['coco/segm_mAP'] == 1


def test_no_detection_scores_zero():
    write_truth([[(0, 10, 10, 50, 50, 0)]])
    assert score('CocoFileMetric', [np.zeros((0, 5), int)])['coco/bbox_mAP'] == 0
