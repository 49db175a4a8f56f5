import sys

import pytest
import torch
from mmcv import ops
from mmcv.ops import RoIAlign, nms, soft_nms
from mmcv.ops.multi_scale_deform_attn import (
    MultiScaleDeformableAttnFunction,
    multi_scale_deformable_attn_pytorch,
)
from mmdet.models.losses.focal_loss import py_sigmoid_focal_loss
from mmengine.config import Config

from rdnet_mm.compat import mmcv_ops
from rdnet_mm.engine.build import model_of
from rdnet_mm.errors import UserError
from rdnet_mm.tasks import task_named
from tests.helpers import MMCV_IS_COMPILED, ROOT, assert_same_function, randomise

pytestmark = pytest.mark.stack


@pytest.fixture
def both(monkeypatch):
    """Runs a function on the compiled ops, then on the stand-in."""
    if not MMCV_IS_COMPILED:
        pytest.skip('needs a compiled mmcv')

    def run(function):
        torch.manual_seed(0)
        compiled = function()
        for op in 'nms', 'roi_align', 'deform_conv', 'modulated_deform_conv':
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


def test_nms_match_equals_the_compiled_one(both):
    torch.testing.assert_close(
        *both(lambda: ops.nms_match(torch.cat([boxes(99), torch.rand(99, 1)], 1), 0.4))
    )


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
        found = model.test_step(task_named('det').random_batch(1, (96, 128), 3))[0].pred_instances
        assert len(found) > 0
        return found.bboxes, found.scores, found.labels, found.masks

    torch.testing.assert_close(*both(detect))


@pytest.mark.skipif(MMCV_IS_COMPILED, reason='needs mmcv-lite')
def test_another_op_says_what_to_install():
    with pytest.raises(UserError, match='Install a compiled mmcv'):
        RoIAlign(2, pool_mode='max')(torch.ones(1, 1, 4, 4), torch.zeros(1, 5))
    with pytest.raises(UserError, match='compiled op `softnms`'):
        soft_nms(boxes(3), torch.rand(3))


@pytest.mark.parametrize(
    ('kind', 'bias'), [('DeformConv2dPack', False), ('ModulatedDeformConv2dPack', True)]
)
def test_deformable_convs_equal_the_compiled_ones(both, kind, bias):
    def run():
        conv = getattr(ops, kind)(4, 6, 3, (2, 1), (1, 2), (1, 2), 2, 2, bias=bias)
        torch.nn.init.normal_(randomise(conv).conv_offset.weight, std=0.1)
        x = torch.randn(2, 4, 9, 11, requires_grad=True)
        out = conv(x)
        return out, torch.autograd.grad(out, [x, *conv.parameters()], torch.randn_like(out))

    torch.testing.assert_close(*both(run), rtol=1e-4, atol=1e-4)


def test_offsets_larger_than_the_output_are_read_as_the_compiled_op_does(both):
    def run():
        x, offset, mask = (
            torch.randn(2, 4, 5, 6),
            torch.randn(2, 18, 9, 11),
            torch.rand(2, 9, 9, 11),
        )
        out = ops.ModulatedDeformConv2d(4, 6, 3, padding=1)(x, offset.requires_grad_(), mask)
        return out, torch.autograd.grad(out, offset, torch.randn_like(out))

    torch.testing.assert_close(*both(run), rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(MMCV_IS_COMPILED, reason='compiled, these two run only on a GPU')
def test_focal_loss_and_deformable_attention_equal_the_toolboxes_python(device):
    x, labels = torch.randn(9, 4, device=device, requires_grad=True), torch.randint(5, (9,))
    one_hot = torch.nn.functional.one_hot(labels, 5)[:, :4].to(device)
    assert_same_function(
        lambda: ops.sigmoid_focal_loss(x, labels.to(device), 2.0, 0.25, None, 'none'),
        lambda: py_sigmoid_focal_loss(x, one_hot, reduction='none'),
        [x],
    )
    shapes, starts = torch.tensor([[3, 4], [2, 2]], device=device), torch.tensor([0, 12])
    sizes = (1, 16, 2, 4), (1, 5, 2, 2, 3, 2), (1, 5, 2, 2, 3)
    value, *sampling = inputs = [torch.rand(s, device=device, requires_grad=True) for s in sizes]
    assert_same_function(
        lambda: MultiScaleDeformableAttnFunction.apply(value, shapes, starts, *sampling, 64),
        lambda: multi_scale_deformable_attn_pytorch(value, shapes, *sampling),
        inputs,
    )


@pytest.mark.skipif(MMCV_IS_COMPILED, reason='tests the stand-in')
@pytest.mark.parametrize('gamma', [0.0, 0.5, 1.0, 2.0])
def test_focal_loss_has_the_right_slope_at_saturated_logits(gamma, device):
    """Far on the right side it is flat. Far on the wrong side it is the cross-entropy's."""
    x = torch.tensor([[200.0, -200], [30, -30], [-200, 200], [-30, 30]], device=device)
    labels = torch.zeros(4, dtype=torch.long, device=device)
    loss = ops.sigmoid_focal_loss(x.requires_grad_(), labels, gamma, 0.25, None, 'sum')
    expected = torch.tensor([[0, 0]] * 2 + [[-0.25, 0.75]] * 2)
    torch.testing.assert_close(torch.autograd.grad(loss, x)[0].cpu(), expected)
