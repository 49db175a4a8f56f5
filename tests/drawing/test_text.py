"""A name is drawn as the text that it is."""

import numpy as np
import pytest
from matplotlib.backends.backend_agg import RendererAgg
from PIL import ImageDraw

from rdnet_mm.drawing.curves import plot_curves
from rdnet_mm.drawing.pictures import Labels, save_sheet

NAMES = ['$x^$', '$a$ and $b$', '_private']


@pytest.mark.parametrize('name', NAMES)
def test_in_the_curves(name, monkeypatch):
    drawn = {}

    def note(renderer, context, x, y, text, *_, ismath=False, **__):
        drawn[text] = ismath

    monkeypatch.setattr(RendererAgg, 'draw_text', note)
    plot_curves('curves.png', [(1, 0.5)], {f'{name}_precision': [(1, 0.5)]})
    assert drawn[f'{name}_precision'] is False


def test_in_the_pictures(monkeypatch):
    drawn = []
    monkeypatch.setattr(
        ImageDraw.ImageDraw, 'text', lambda pen, place, text, *_: drawn.append(text)
    )
    labels = Labels(classes=np.arange(3), boxes=np.array([[1, 1, 5, 5]] * 3))
    save_sheet('sheet.png', [np.zeros((8, 8, 3), np.uint8)], dict(truth=[labels]), NAMES)
    assert drawn == [*NAMES, 'truth', *NAMES]  # the captions, the title and the legend
