"""What the detectors' stock heads are handed."""

from copy import deepcopy

import pytest
import torch
from mmcv.ops import RoIAlign
from mmdet.registry import MODELS
from mmengine.config import Config
from torchvision.ops import roi_align

from rdnet_mm.engine.build import model_of
from rdnet_mm.nn import RDNet
from rdnet_mm.tasks import task_named
from tests.helpers import MMCV_IS_COMPILED, ROOT, TINY, assert_same_function, relative_error
from tests.models.detection import SHAPES, STRIDES, both, feature_maps, random_boxes

pytestmark = pytest.mark.stack


def extractor(kind):
    layer = dict(type='RoIAlign', output_size=2, sampling_ratio=0)
    return MODELS.build(dict(type=kind, roi_layer=layer, out_channels=3, featmap_strides=[1]))


def test_boxes_are_not_rounded_to_the_features_precision():
    x = torch.randn(1, 3, 4, 1400).bfloat16()
    rois = torch.tensor([[0, 1301.0, 0, 1307, 4]])
    expected = roi_align(x.float(), rois, 2, aligned=True)
    torch.testing.assert_close(extractor('Float32RoIExtractor')([x], rois), expected.bfloat16())
    if not MMCV_IS_COMPILED:  # the compiled op has no bfloat16 at all
        assert relative_error(extractor('SingleRoIExtractor')([x], rois), expected) > 0.1


@pytest.mark.skipif(not MMCV_IS_COMPILED, reason='needs a compiled mmcv')
def test_the_compiled_roi_align_reads_our_features_right():
    (x,) = RDNet(TINY, out_indices=0)(torch.randn(1, 3, 64, 64))
    rois = torch.tensor([[0, 1.0, 2, 12, 13]])
    expected = roi_align(x, rois, 3, aligned=True)
    torch.testing.assert_close(RoIAlign(3)(x, rois), expected)
    misread = RoIAlign(3)(x.contiguous(memory_format=torch.channels_last), rois)
    assert relative_error(misread, expected) > 0.1


@pytest.mark.parametrize('half', [False, True])
@pytest.mark.parametrize('rpn', ['SparseRPNHead', 'RPNHead'])
def test_every_hooked_roi_align_gets_contiguous_features_and_float32_boxes(half, rpn, device):
    cfg = Config.fromfile(ROOT / 'configs/demo/det.py')
    cfg.model.rpn_head.type = rpn
    model = model_of(cfg).to(device)
    model.roi_head.test_cfg.score_thr = 0
    seen = set()
    for layer in filter(lambda m: isinstance(m, RoIAlign), model.modules()):
        layer.register_forward_pre_hook(lambda _, a: seen.add((a[0].is_contiguous(), a[1].dtype)))
    batch = task_named('det').random_batch(2, (96, 128), 3)
    with torch.autocast(device, torch.bfloat16, enabled=half):
        losses = model(**model.data_preprocessor(deepcopy(batch), True), mode='loss')
        with torch.no_grad():
            found = model.eval().test_step(batch)[0].pred_instances
    assert seen == {(True, torch.float32)} and model.parse_losses(losses)[0].isfinite()
    assert not torch.equal(found.bboxes, found.bboxes.bfloat16().float())
    assert len(found) and found.bboxes.dtype == found.scores.dtype == torch.float32


@pytest.mark.parametrize(
    ('layer', 'scale_factor'),
    [({}, None), (dict(sampling_ratio=2), None), (dict(aligned=False), None), ({}, 1.3)],
)
def test_a_pyramid_gives_the_features_and_gradients_of_stock(layer, scale_factor, device):
    cfg = dict(out_channels=3, featmap_strides=STRIDES[:4], finest_scale=6)
    cfg['roi_layer'] = dict(type='RoIAlign', output_size=(3, 4), **layer)
    ours, stock = both('Float32RoIExtractor', 'SingleRoIExtractor', cfg, device)
    maps = feature_maps(3, device)[:4]
    boxes = torch.cat([random_boxes(19, SHAPES[0]), torch.tensor([[0, 0, 120, 90]])])
    rois = torch.cat([torch.randint(3, (20, 1)), boxes], dim=1).to(device)
    assert len(stock.map_roi_levels(rois, 4).unique()) == 4
    last = [x.contiguous(memory_format=torch.channels_last) for x in maps]
    assert_same_function(
        lambda: ours(last, rois, scale_factor), lambda: stock(maps, rois, scale_factor), maps
    )
