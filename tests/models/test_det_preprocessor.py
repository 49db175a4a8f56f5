import numpy as np
import pytest
import torch

from tests.models.detection import SHAPES, both, data_samples

pytestmark = pytest.mark.stack

SETTINGS = dict(mean=[1, 2, 3], std=[4, 5, 6], bgr_to_rgb=True, pad_mask=True, pad_size_divisor=32)


@pytest.mark.parametrize('polygons', [False, True])
@pytest.mark.parametrize('changes', [{}, dict(bgr_to_rgb=False, mask_pad_value=1)])
def test_equals_stock_and_leaves_its_input_alone(changes, polygons, device):
    images = [torch.randint(256, (3, *shape), dtype=torch.uint8) for shape in SHAPES]
    batch = dict(inputs=images, data_samples=data_samples((2, 0, 3), 'cpu', polygons))
    parts = both('FastDetDataPreprocessor', 'DetDataPreprocessor', SETTINGS | changes, device)
    got, expected = (part(batch, training=True) for part in parts)
    assert torch.equal(got['inputs'], expected['inputs'])
    for ours, stock in zip(got['data_samples'], expected['data_samples'], strict=True):
        assert ours.metainfo == stock.metainfo
        np.testing.assert_equal(vars(ours.gt_instances.masks), vars(stock.gt_instances.masks))
    assert [s.gt_instances.masks.width for s in batch['data_samples']] == [w for _, w in SHAPES]
    stacked = dict(inputs=torch.stack([images[0]] * 2))
    assert torch.equal(*(part(stacked)['inputs'] for part in parts))
