import pytest
import torch
from torchvision.ops import nms

from rdnet_mm.ops.detection.nms import grouped_nms

pytestmark = pytest.mark.stack


@pytest.mark.parametrize('threshold', [0.1, 0.5, 0.7])
def test_each_group_equals_torchvision_on_its_usable_boxes(threshold, device):
    sizes = [601, 1, 64, 33]
    corners = torch.rand(2, sum(sizes), 2) * 40
    boxes = torch.cat([corners, corners + 5 + torch.rand_like(corners) * 30], dim=2)
    usable = torch.rand(boxes.shape[:2]) < 0.9
    expected = torch.zeros_like(usable)
    for image in range(2):
        for group in torch.arange(sum(sizes)).split(sizes):
            own = group[usable[image, group]]
            expected[image, own[nms(boxes[image, own], -own.float(), threshold)]] = True
    got = grouped_nms(boxes.to(device), usable.to(device), sizes, threshold)
    assert torch.equal(got.cpu(), expected)


def test_a_suppressed_box_suppresses_nothing(device):
    """In a chain where each box overlaps only its neighbours, every other one survives."""
    boxes = torch.tensor([0.0, 0, 10, 10]) + torch.arange(300)[:, None] * torch.tensor([3, 0, 3, 0])
    got = grouped_nms(boxes[None].to(device), torch.ones(1, 300).bool().to(device), [300], 0.5)
    assert torch.equal(got[0].cpu(), torch.arange(300) % 2 == 0)
