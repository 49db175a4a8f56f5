import numpy as np
import pytest
from PIL import Image

COLOURS = {'blue_sky': (40, 40, 200), 'grass': (40, 200, 40), 'red "brick"': (200, 40, 40)}


@pytest.fixture(scope='session')
def colours(tmp_path_factory):
    """Class folders of noisy 32×32 images, which their colour tells apart: 48 + 12 of them."""
    root, random = tmp_path_factory.mktemp('my colours'), np.random.default_rng(0)
    for split, count in ('train', 16), ('val', 4):
        for name, colour in COLOURS.items():
            (root / split / name).mkdir(parents=True)
            for index in range(count):
                pixels = colour + random.integers(-40, 40, (32, 32, 3))
                Image.fromarray(pixels.astype(np.uint8)).save(root / split / name / f'{index}.png')
    return root
