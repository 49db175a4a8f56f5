import pytest
import torch
from mmdet.models.roi_heads.mask_heads.fcn_mask_head import _do_paste_mask
from mmengine.config import ConfigDict
from mmengine.structures import InstanceData

from rdnet_mm.ops.detection.paste import paste_masks
from tests.models.detection import both, random_boxes

pytestmark = pytest.mark.stack


@pytest.mark.parametrize('threshold', [0.5, 0.2])
def test_pasting_equals_stock_but_for_rounding_at_the_threshold(threshold, device, monkeypatch):
    monkeypatch.setattr('rdnet_mm.ops.detection.paste.CHUNK_PIXELS', 3 * 41 * 57)
    unusual = torch.tensor([[-9.0, -5, 70, 50], [7, 3, 7, 30], [20, 20, 20.7, 20.9]])
    masks, boxes = torch.rand(11, 6, 9), torch.cat([random_boxes(8, (41, 57)), unusual])
    expected = _do_paste_mask(masks[:, None], boxes, 41, 57, skip_empty=False)[0]
    got = paste_masks(masks.to(device), boxes.to(device), (41, 57), threshold).cpu()
    clear = (expected - threshold).abs() > 1e-5
    assert clear.float().mean() > 0.999 and torch.equal(got[clear], (expected >= threshold)[clear])


@pytest.mark.gpu
@pytest.mark.parametrize('rescale', [False, True])
@pytest.mark.parametrize(('agnostic', 'activated'), [(False, False), (True, False), (False, True)])
def test_predictions_equal_stock(rescale, agnostic, activated):
    cfg = dict(num_convs=0, in_channels=2, num_classes=3, class_agnostic=agnostic)
    logits, labels = torch.randn(5, 1 if agnostic else 3, 8, 8) * 3, torch.randint(3, (5,))
    boxes, meta = random_boxes(5, (60, 91)), dict(ori_shape=(40, 70), scale_factor=(1.3, 1.5))
    results = []
    for head in both('FastFCNMaskHead', 'FCNMaskHead', cfg, 'cuda'):
        found = InstanceData(bboxes=boxes.clone(), labels=labels).to('cuda')
        masks = (logits.sigmoid() if activated else logits).cuda()
        settings = ConfigDict(mask_thr_binary=0.5)
        head.predict_by_feat([masks], [found], [meta], settings, rescale, activated)
        results.append(dict(found.cpu().items()))
    torch.testing.assert_close(*results)
    assert results[0]['masks'].any()
