import pytest
import torch
import torch.nn.functional as F
from mmengine.structures import PixelData
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample

pytestmark = pytest.mark.stack
WEIGHTS = [0.5, 1.0, 3.0]


@pytest.mark.parametrize('head', ['FCNHead', 'FusedFCNHead', 'PSPHead'])
@pytest.mark.parametrize('others', [[], [dict(type='mmseg.DiceLoss')]], ids=['alone', 'dice'])
def test_ignored_pixels_take_no_class_weight(head, others):
    losses = [dict(type='mmseg.CrossEntropyLoss', class_weight=WEIGHTS), *others]
    head = MODELS.build(
        dict(type=head, in_channels=4, channels=4, num_classes=3, loss_decode=losses)
    )
    logits, labels = torch.randn(2, 3, 8, 8), torch.randint(3, (2, 8, 8))
    labels[:, :3] = 255
    samples = [SegDataSample(gt_sem_seg=PixelData(data=mask[None])) for mask in labels]
    expected = F.cross_entropy(logits, labels, torch.tensor(WEIGHTS), ignore_index=255)
    torch.testing.assert_close(head.loss_by_feat(logits, samples)['loss_ce'], expected)
