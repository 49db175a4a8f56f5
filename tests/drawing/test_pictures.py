"""Captions can be read, and hide neither each other nor small objects."""

from itertools import combinations

import numpy as np
import pytest
from PIL import ImageDraw

from rdnet_mm.data.labels import Labels
from rdnet_mm.drawing.pictures import annotate


@pytest.mark.parametrize(('side', 'count'), [(32, 1), (640, 12), (3000, 300)])
def test_captions_are_whole_and_apart_and_leave_the_objects_in_view(side, count, monkeypatch):
    rng, drawn = np.random.default_rng(0), []
    cells = rng.permutation((side // 32) ** 2)[:count]
    corners = 32 * np.stack(np.divmod(cells, side // 32), 1) + 11
    boxes = np.concatenate([corners, corners + 10], 1)
    monkeypatch.setattr(
        ImageDraw.ImageDraw,
        'text',
        lambda pen, place, text, ink, font: drawn.append(pen.textbbox(place, text, font)),
    )
    labels = Labels(classes=np.zeros(count, int), boxes=boxes, scores=np.ones(count))
    picture = annotate(np.zeros((side, side, 3), np.uint8), labels, ['cell'])
    assert len(drawn) >= 0.95 * count
    for left, top, right, bottom in drawn:
        assert bottom - top >= max(9, side / 300) and 0 <= left < right <= picture.width
    for a, b in combinations(drawn, 2):
        assert a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1]
    pixels = np.array(picture)
    for left, top, right, bottom in boxes * (picture.width // side):
        assert not pixels[top:bottom, left:right].any() and pixels[top - 1, left].any()
