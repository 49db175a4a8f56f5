"""Run lengths, and tiles merged from a predictor that knows the truth."""

import cv2
import numpy as np
import pytest
from pycocotools.mask import encode

from rdnet_mm.data import tiles as tiling
from rdnet_mm.data.labels import Labels
from rdnet_mm.data.run_lengths import Mask, Masks
from rdnet_mm.data.tile_merging import merge_detections, require_overlap
from rdnet_mm.data.tiles import Tiles, average_logits
from rdnet_mm.errors import UserError

SHAPE, TILES = (190, 230), Tiles((64, 80), (48, 56))


@pytest.mark.parametrize('share', [0, 0.1, 0.9, 1])
def test_run_lengths_agree_with_pixels_and_with_pycocotools(share):
    a, b = pixels = np.random.default_rng(0).random((2, 13, 9)) < share
    masks, window = Masks.of(pixels), (slice(3, 11), slice(2, 7))
    assert np.array_equal(masks.astype(bool), pixels)
    assert masks.coco() == [encode(np.asfortranarray(mask, np.uint8)) for mask in pixels]
    assert np.array_equal(Mask.union(masks).runs, Mask.of(a | b).runs)
    assert np.array_equal(Mask.of(a).pixels(window), a[window]) and Mask.of(a).area == a.sum()


@pytest.mark.parametrize('limit', [2**28, 1])
@pytest.mark.parametrize('shape', [SHAPE, (20, 300), (65, 81)])
def test_strips_hold_the_mean_of_the_tiles(shape, limit, monkeypatch):
    monkeypatch.setattr(tiling, 'STRIP_LIMIT', limit)

    def logits_of(window):
        rng = np.random.default_rng([window[0].start, window[1].start])
        return rng.random((*tiling.shape_of(window), 3), np.float32)

    total, visits, got = np.zeros((3, *shape, 3))
    for window in TILES.windows(shape):
        total[window] += logits_of(window)
        visits[window] += 1
    for window, logits in average_logits(TILES, shape, 3, logits_of):
        got[window] += logits
    np.testing.assert_allclose(got, total / visits, rtol=1e-6)


def test_tiles_that_cannot_work_are_refused():
    for settings in dict(crop_size=8, stride=9), dict(crop_size=8), dict(crop_size=8, stride=0), 8:
        with pytest.raises(UserError, match='stride'):
            Tiles.read(settings)
    with pytest.raises(UserError, match='must overlap'):
        require_overlap(Tiles.read(dict(crop_size=8, stride=(4, 8))))


def box_of(mask):
    x, y, w, h = cv2.boundingRect(mask.astype(np.uint8))
    return [x, y, x + w, y + h]


def merged(objects, with_masks, jitter=0, tiles=TILES):
    """What comes of a detector that finds the visible part of each of the (K, H, W) `objects`."""
    rng, found = np.random.default_rng(0), []
    for rows, columns in tiles.windows(SHAPE):
        parts = objects[:, rows, columns]
        parts = parts[parts.any(axis=(1, 2))]
        boxes = np.array(list(map(box_of, parts)), np.float32).reshape(-1, 4)
        boxes += rng.uniform(-jitter, jitter, boxes.shape)
        scores, classes = rng.uniform(0.5, 1, len(parts)), np.zeros(len(parts), int)
        found.append(Labels(None, classes, boxes, parts if with_masks else None, scores))
    return merge_detections(tiles, SHAPE, found)


def ellipses(seed, count, largest):
    rng, objects = np.random.default_rng(seed), np.zeros((count, *SHAPE), np.uint8)
    for mask in objects:
        centre, axes = rng.integers(0, SHAPE[::-1]).tolist(), rng.integers(3, largest, 2).tolist()
        cv2.ellipse(mask, centre, axes, rng.uniform(0, 180), 0, 360, 1, -1)
    return objects.astype(bool)


@pytest.mark.parametrize('tiles', [TILES, Tiles((64, 64), (24, 24)), Tiles((64, 64), (60, 60))])
@pytest.mark.parametrize('seed', range(4))
def test_overlapping_objects_of_any_size_each_give_their_own_mask(seed, tiles):
    objects = np.concatenate([ellipses(seed, 25, 12), ellipses(seed + 99, 5, 90)])
    labels = merged(objects, True, tiles=tiles)
    assert sorted(labels.boxes.tolist()) == sorted(map(box_of, objects))
    assert sorted(mask.tobytes() for mask in labels.masks) == sorted(map(bytes, objects))
    assert (np.diff(labels.scores) <= 0).all()


@pytest.mark.parametrize('seed', range(8))
def test_boxes_alone_are_enough(seed):
    objects = np.concatenate([ellipses(seed, 25, 12), ellipses(seed + 99, 1, 90)])
    assert sorted(merged(objects, False).boxes.tolist()) == sorted(map(box_of, objects))


@pytest.mark.parametrize('side', [7, 16, 24, 50])
def test_touching_neighbours_stay_apart_though_the_boxes_are_rough(side):
    """At 16 and 24 pixels, the objects are as large as the tiles' overlap."""
    y, x = np.indices(SHAPE) // side
    inside = (y < SHAPE[0] // side) & (x < SHAPE[1] // side)
    objects = np.stack([x + 99 * y == number for number in np.unique((x + 99 * y)[inside])])
    boxes, truth = merged(objects, False, jitter=0.5).boxes, np.array(list(map(box_of, objects)))
    assert len(boxes) == len(truth)
    assert abs(boxes - truth[:, None]).max(axis=2).min(axis=1).max() <= 0.5


def detections(*rows):
    table = np.array(rows, np.float32).reshape(-1, 6)
    return Labels(None, table[:, 0].astype(int), table[:, 2:], None, table[:, 1])


def test_a_fragment_gives_way_to_the_whole_even_with_a_higher_score_or_another_class():
    left = detections([0, 0.9, 74, 10, 80, 20], [1, 0.9, 76, 40, 80, 50])
    right = detections([0, 0.6, 18, 8, 40, 22], [0, 0.5, 20, 38, 40, 52])
    labels = merge_detections(TILES, (64, 136), [left, right])
    assert labels.boxes.tolist() == [[74, 8, 96, 22], [76, 38, 96, 52]]
    assert labels.classes.tolist() == [0, 0]


def test_a_weak_duplicate_does_not_keep_two_confident_ones_apart():
    left = detections([0, 0.9, 60, 10, 76, 30], [0, 0.1, 60, 10, 76, 27])
    right = detections([0, 0.8, 4, 10, 20, 28])
    assert merge_detections(TILES, (64, 136), [left, right]).scores == pytest.approx([0.9, 0.1])


def test_an_image_with_nothing_in_it():
    labels = merged(np.zeros((0, *SHAPE), bool), True)
    assert labels.boxes.shape == (0, 4) and labels.masks.shape == (0, *SHAPE)
