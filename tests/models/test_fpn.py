import pytest
import torch

from tests.helpers import EXACT, assert_same_function, relative_error
from tests.models.detection import both

pytestmark = pytest.mark.stack

NECK = dict(in_channels=[3, 4, 5, 6], out_channels=4, num_outs=6, norm_cfg=dict(type='BN'))
#: The first halves evenly at each level, and the second does not.
SIZES = (16, 24), (18, 13)


def inputs(size, device):
    shapes = [(2, 3 + i, -(-size[0] // 2**i), -(-size[1] // 2**i)) for i in range(4)]
    return [torch.randn(shape).to(device).requires_grad_() for shape in shapes]


def flat(maps):
    return torch.cat([x.flatten() for x in maps])


@pytest.mark.parametrize('size', SIZES)
@pytest.mark.parametrize(
    'changes',
    [
        {},
        dict(start_level=1, num_outs=4, add_extra_convs='on_input'),
        dict(add_extra_convs='on_lateral', relu_before_extra_convs=True),
        dict(add_extra_convs='on_output', act_cfg=dict(type='ReLU')),
        dict(end_level=2, num_outs=3),
        dict(upsample_cfg=dict(mode='bilinear')),
    ],
)
def test_equals_stock(changes, size, device):
    ours, stock = (neck.double() for neck in both('FastFPN', 'FPN', NECK | changes, device))
    maps = [x.double() for x in inputs(size, device)]
    assert all(x.is_contiguous() for x in ours(maps))
    used = maps[ours.start_level : ours.backbone_end_level]
    assert_same_function(lambda: flat(ours(maps)), lambda: flat(stock(maps)), used, **EXACT)


@pytest.mark.parametrize('size', SIZES)
def test_half_precision_errs_little_more_than_stock(size, device):
    necks, maps = both('FastFPN', 'FPN', NECK | dict(num_outs=5), device), inputs(size, device)
    truth = flat(necks[1](maps))
    with torch.autocast(device, torch.bfloat16):
        errors = [relative_error(flat(neck(maps)), truth) for neck in necks]
    assert errors[0] < 1.5 * errors[1]
