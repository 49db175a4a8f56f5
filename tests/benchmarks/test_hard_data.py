import numpy as np
import pytest
from PIL import Image

from benchmarks.hard_data import learn


@pytest.mark.slow
@pytest.mark.parametrize('case', ['fifth_band', 'low_bits'])
def test_a_class_that_8_bit_photos_would_lose_is_learned(case, tmp_path):
    assert learn(case, tmp_path) > 80  # predicting only the background scores about 42
    truth, predicted = (
        np.array(Image.open(tmp_path / name))
        for name in ('data/masks/val/0.png', 'predicted/masks/0.png')
    )
    assert (truth & predicted).sum() / (truth | predicted).sum() > 0.7
