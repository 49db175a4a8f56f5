"""The RoIAlign kernels, against torchvision's operator box by box."""

import pytest
import torch
from torchvision.ops import roi_align

from rdnet_mm.ops.detection.roi_align import pyramid_roi_align
from tests.helpers import relative_error

pytestmark = pytest.mark.stack

SCALES = [1 / 2, 1 / 4, 1 / 7]
#: In an image of 70×90: ordinary, whole, beyond each edge, outside, thin, tiny, and with no area.
BOXES = [
    [10.3, 7.9, 55.1, 40.2],
    [0, 0, 90, 70],
    [-30, -20, 20, 15],
    [60, 50, 130, 99],
    [200, 200, 220, 230],
    [1, 30, 89, 30.8],
    [40.2, 40.1, 40.5, 40.4],
    [25, 25, 25, 25],
]


@pytest.mark.parametrize(
    ('dtype', 'channels', 'size', 'samples'),
    [
        (torch.float32, 5, (7, 7), 0),
        (torch.bfloat16, 130, (3, 2), 2),
        (torch.float16, 8, (9, 14), 0),
    ],
)
def test_features_and_gradients_equal_torchvision(dtype, channels, size, samples, device):
    compare(dtype, channels, size, samples, device)


@pytest.mark.gpu
def test_boxes_that_span_several_tiles(monkeypatch):
    """Triton's interpreter takes larger tiles than a GPU, unless it is told not to."""
    monkeypatch.setattr('rdnet_mm.ops.kernels.roi_align.BINS', 8)
    monkeypatch.setattr('rdnet_mm.ops.kernels.roi_align.PIXELS', 8)
    compare(torch.float32, 3, (9, 10), 0, 'cuda')


@pytest.mark.gpu
@pytest.mark.slow
def test_more_boxes_than_the_gradient_looks_through_at_once():
    compare(torch.float32, 3, (2, 2), 1, 'cuda', repeats=33)


def compare(dtype, channels, size, samples, device, repeats=1):
    maps = [torch.randn(2, channels, int(70 * s), int(90 * s)).to(dtype) for s in SCALES]
    boxes, count = torch.tensor(BOXES * repeats), len(BOXES) * repeats
    rois = torch.cat([torch.arange(count)[:, None] % 2, boxes], dim=1)
    levels = torch.tensor([0, 1, 1, 0, 1, 0, 1, 0] * repeats)  # the last level gets no box

    exact = [x.double().requires_grad_() for x in maps]
    expected = torch.cat(
        [
            roi_align(exact[level], roi[None].double(), size, SCALES[level], samples, aligned=True)
            for roi, level in zip(rois, levels, strict=True)
        ]
    )
    maps = [x.to(device).requires_grad_() for x in maps]
    got = pyramid_roi_align(maps, rois.to(device), levels.to(device), SCALES, size, samples)
    direction = torch.randn_like(expected).to(dtype)
    *gradients, unused = torch.autograd.grad(got, maps, direction.to(device))
    truths = expected, *torch.autograd.grad(expected, exact[:2], direction.double())
    for ours, truth in zip([got, *gradients], truths, strict=True):
        assert relative_error(ours.cpu(), truth) < max(torch.finfo(dtype).eps, 1e-5)
    assert got.dtype == dtype and got.is_contiguous() and not unused.any()


def test_no_boxes_give_no_features_and_zero_gradients(device):
    x, rois = torch.randn(1, 4, 5, 5, device=device, requires_grad=True), torch.zeros(0, 5)
    out = pyramid_roi_align([x], rois.to(device), rois[:, 0].long().to(device), [1.0], (2, 2), 0)
    assert out.shape == (0, 4, 2, 2) and not torch.autograd.grad(out.sum(), x)[0].any()
