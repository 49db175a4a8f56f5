import sys

import pytest
import torch
from mmcv.ops import RoIAlign, nms, soft_nms
from mmengine.config import Config

from rdnet_mm.compat import mmcv_ops
from rdnet_mm.engine.building import model_of
from rdnet_mm.engine.samples import random_batch
from rdnet_mm.errors import UserError
from tests.helpers import ROOT

pytestmark = pytest.mark.stack


@pytest.fixture
def both(monkeypatch):
    """Runs a function on the compiled ops, then on the stand-in."""
    if not mmcv_ops.is_compiled():
        pytest.skip('needs a compiled mmcv')

    def run(function):
        torch.manual_seed(0)
        compiled = function()
        for op in 'nms', 'roi_align':
            monkeypatch.setattr(sys.modules[f'mmcv.ops.{op}'], 'ext_module', mmcv_ops._StandIn('x'))
        torch.manual_seed(0)
        return function(), compiled

    return run


def boxes(count):
    corners = torch.rand(count, 2) * 30 - 3
    return torch.cat([corners, corners + torch.rand(count, 2) * 20], dim=1)


@pytest.mark.parametrize('offset', [0, 1])
def test_nms_equals_the_compiled_one(both, offset):
    torch.testing.assert_close(*both(lambda: nms(boxes(500), torch.rand(500), 0.4, offset)))


@pytest.mark.parametrize(('sampling', 'aligned'), [(0, True), (2, True), (0, False)])
def test_roi_align_equals_the_compiled_one(both, sampling, aligned):
    def run():
        x = torch.randn(2, 4, 20, 24, requires_grad=True)
        rois = torch.cat([torch.randint(2, (30, 1)), boxes(30)], dim=1)
        out = RoIAlign((3, 5), 0.5, sampling, aligned=aligned)(x, rois)
        return out, torch.autograd.grad(out, x, torch.randn_like(out))

    torch.testing.assert_close(*both(run))


def test_a_detector_finds_the_same_with_either(both):
    model = model_of(Config.fromfile(ROOT / 'configs/demo/det.py')).eval()

    @torch.no_grad()
    def detect():
        found = model.test_step(random_batch('mmdet', 1, (96, 128), 3))[0].pred_instances
        assert len(found) > 0
        return found.bboxes, found.scores, found.labels, found.masks

    torch.testing.assert_close(*both(detect))


@pytest.mark.skipif(mmcv_ops.is_compiled(), reason='needs mmcv-lite')
def test_another_op_says_what_to_install():
    with pytest.raises(UserError, match='Install a compiled mmcv'):
        RoIAlign(2, pool_mode='max')(torch.ones(1, 1, 4, 4), torch.zeros(1, 5))
    with pytest.raises(UserError, match='compiled op `softnms`'):
        soft_nms(boxes(3), torch.rand(3))
