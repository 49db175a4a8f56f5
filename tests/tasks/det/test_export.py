"""Whole detectors in ONNX. Tracing one takes seconds, so the tests share two files."""

import io
from contextlib import redirect_stdout
from operator import attrgetter
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from mmdet.structures import DetDataSample
from mmengine.config import Config
from PIL import Image

from rdnet_mm.analysis.exported import load_exported
from rdnet_mm.cfg.read import read_config
from rdnet_mm.engine.build import model_of, trained_model, with_stock_parts
from rdnet_mm.engine.export.graphs import HALF_TOLERANCE, TOLERANCE, GraphOptions, export_graph
from rdnet_mm.engine.export.half import convert_to_half
from rdnet_mm.engine.predictor import Predictor
from rdnet_mm.ops.detection.paste import paste_masks
from rdnet_mm.tasks.det.export import EXPORTER
from rdnet_mm.tasks.det.export.check import THRESHOLD, check_detector
from rdnet_mm.tasks.export import Mismatch
from tests.helpers import ROOT, cli, randomise
from tests.runtimes import RUNTIMES

pytestmark = pytest.mark.slow
DEMO = ROOT / 'configs/demo/det.py'


@pytest.fixture(scope='module')
def exported(trained, tmp_path_factory):
    """The demo's Mask R-CNN as a file, and what the command printed."""
    file, checkpoint = tmp_path_factory.mktemp('exported') / 'det.onnx', trained('det')
    with redirect_stdout(io.StringIO()) as printed:
        cli('export', DEMO, checkpoint, '--out', file)
    return file, printed.getvalue()


@pytest.fixture
def model(trained):
    return trained_model(Config.fromfile(DEMO), str(trained('det'))).cpu().requires_grad_(False)


def edited(file, changes):
    """A copy of `file` in which each function of `changes` has changed the constant of its name."""
    graph = onnx.load(file)
    constants = {constant.name: constant for constant in graph.graph.initializer}
    for name, change in changes.items():
        value = np.float32(change(onnx.numpy_helper.to_array(constants[name])))
        constants[name].CopyFrom(onnx.numpy_helper.from_array(np.asarray(value), name))
    onnx.save(graph, 'edited.onnx')
    return Path('edited.onnx')


def check(file, model, tolerance=TOLERANCE):
    return check_detector(file, model, [torch.randn(1, 3, 150, 200)], tolerance)


def predicted(model, images):
    """mmdet's detections in a normalised image."""
    size = tuple(images.shape[2:])
    sample = DetDataSample(metainfo=dict(img_shape=size, ori_shape=size, scale_factor=(1.0, 1.0)))
    padded = torch.nn.functional.pad(images, (0, -size[1] % 32, 0, -size[0] % 32))
    return model.predict(padded, [sample])[0].pred_instances


def assert_same_detections(outputs, boxes, scores, labels, masks):
    assert len(boxes) > 0
    np.testing.assert_allclose(outputs[0], boxes, atol=0.01)
    np.testing.assert_allclose(outputs[1], scores, atol=1e-4)
    np.testing.assert_array_equal(outputs[2], labels)
    pasted = paste_masks(torch.tensor(outputs[3]), torch.tensor(outputs[0]), masks.shape[1:], 0.5)
    solid = (outputs[0][:, 2:] > outputs[0][:, :2]).all(axis=1)
    pasted, masks = pasted.numpy()[solid], np.asarray(masks)[solid]
    assert masks.any() and (pasted != masks).sum() <= 1e-3 * masks.sum()


@pytest.mark.parametrize('runtime', RUNTIMES)
def test_a_mask_rcnn_gives_what_predict_does_at_any_size(exported, demos, trained, runtime):
    file, printed = exported
    assert 'one image at any size' in printed and 'boxes, scores, labels and masks' in printed
    run, predictor = RUNTIMES[runtime](file), Predictor(DEMO, trained('det'))
    steps = load_exported(file, '.onnx')[1]['preprocessing']
    assert steps['pad_to_multiple_of'] == 1  # the graph pads by itself
    for size in (150, 77), (230, 301), (20, 9):
        Image.open(demos['det'].root / 'val/0000.png').resize(size).save('image.png')
        pixels = (np.array(Image.open('image.png')) - steps['mean']) / steps['std']
        outputs = run(torch.tensor(pixels).permute(2, 0, 1)[None].float())
        labels = next(iter(predictor('image.png'))).labels
        assert_same_detections(outputs, labels.boxes, labels.scores, labels.classes, labels.masks)


def test_the_file_is_standard_onnx_with_the_documented_names(exported):
    onnx.checker.check_model(exported[0], full_check=True)
    graph = onnx.load(exported[0]).graph
    assert [value.name for value in graph.input] == ['images']
    assert [value.name for value in graph.output] == ['boxes', 'scores', 'labels', 'masks']
    assert {node.domain for node in graph.node} == {''}
    assert str(ROOT).encode() not in exported[0].read_bytes()


def test_a_model_that_detects_nothing_is_still_checked(exported, model):
    def background(bias):
        return bias + np.float32([0, 0, 0, 9])

    file = edited(exported[0], {'model.roi_head.bbox_head.fc_cls.bias': background})
    model.roi_head.bbox_head.fc_cls.bias[-1] += 9
    for load in RUNTIMES.values():
        outputs = load(file)(torch.randn(1, 3, 90, 70))
        assert [x.shape for x in outputs] == [(0, 4), (0,), (0,), (0, 28, 28)]
    assert check(file, model) < TOLERANCE
    model.roi_head.bbox_head.fc_reg.bias += 0.5
    with pytest.raises(Mismatch, match='detections'):
        check(file, model)


@pytest.mark.parametrize(
    ('part', 'name', 'value', 'wrong'),
    [
        ('data_preprocessor', 'pad_value', 1, 'proposals'),
        ('rpn_head.bbox_coder', 'clip_border', False, 'proposals'),
        ('rpn_head.test_cfg', 'nms_pre', 10, 'proposals'),
        ('rpn_head.test_cfg', 'max_per_img', 70, 'proposals'),
        ('rpn_head.test_cfg.nms', 'iou_threshold', 0.3, 'proposals'),
        ('roi_head.test_cfg.nms', 'iou_threshold', 0.05, 'detections'),
        ('roi_head.test_cfg', 'max_per_img', 5, 'detections'),
        ('roi_head.bbox_head.bbox_coder', 'means', (0.05, 0, 0, 0), 'detections'),
        ('roi_head.bbox_roi_extractor', 'finest_scale', 4, 'detections'),
        ('roi_head.mask_roi_extractor', 'finest_scale', 4, 'masks'),
    ],
)
def test_the_check_finds_a_setting_that_the_file_lacks(exported, model, part, name, value, wrong):
    setattr(attrgetter(part)(model), name, value)
    with pytest.raises(Mismatch, match=wrong):
        check(exported[0], model)


def test_the_check_finds_a_wrong_score_threshold(exported, model):
    with pytest.raises(Mismatch, match=r'above 0\.05'):
        check(edited(exported[0], {THRESHOLD: lambda _: 0.99}), model)


@pytest.mark.parametrize('layer', ['rpn_head.rpn_cls', 'roi_head.bbox_head.fc_cls'])
def test_ties_that_fall_the_other_way_pass_the_check(exported, model, layer):
    """Scores that differ only in their last bits, and in the opposite order in the file."""
    scorer = attrgetter(layer)(model)
    scorer.weight *= 3e-5
    scorer.bias.zero_()
    changes = {'weight': lambda weight: weight * -3e-5, 'bias': np.zeros_like}
    file = edited(exported[0], {f'model.{layer}.{key}': f for key, f in changes.items()})
    images = torch.randn(1, 3, 150, 200)
    boxes = load_exported(file, '.onnx')[0](images)[0]
    assert torch.cdist(boxes, predicted(model, images).bboxes).amin(dim=1).max() > 1
    assert check(file, model) < TOLERANCE


def cascade_config():
    """mmdet's own Cascade Mask R-CNN, made narrow, on a timm backbone that takes five bands."""
    cfg = read_config('mmdet::cascade_rcnn/cascade-mask-rcnn_r50_fpn_1x_coco.py')
    model, heads = cfg.model, cfg.model.roi_head
    model.data_preprocessor.update(mean=[0], std=[1], bgr_to_rgb=False)
    model.backbone = dict(
        type='mmpretrain.Timm', arch='test_convnext', in_channels=5, out_indices=(0, 1, 2, 3)
    )
    model.neck.update(in_channels=[24, 32, 48, 64], out_channels=8)
    model.rpn_head.update(in_channels=8, feat_channels=8)
    heads.bbox_roi_extractor.out_channels = heads.mask_roi_extractor.out_channels = 8
    heads.mask_head.update(in_channels=8, conv_out_channels=8, num_convs=1, num_classes=3)
    for stage, head in enumerate(heads.bbox_head):
        head.update(in_channels=8, fc_out_channels=16, num_classes=3, reg_class_agnostic=stage == 1)
    model.test_cfg.rpn.update(nms_pre=60, max_per_img=40)
    model.test_cfg.tiles = dict(crop_size=(64, 64), stride=(48, 48))
    return cfg


def test_a_stock_cascade_on_five_bands_gives_what_mmdet_does():
    cfg = cascade_config()
    model, file = randomise(model_of(cfg)).requires_grad_(False), Path('cascade.onnx')
    model.eval()
    # This pushes boxes off the edge, where clipping leaves them with no area.
    for head in model.roi_head.bbox_head[::2]:
        head.fc_reg.bias[::4] += 1 / head.bbox_coder.stds[0]
    export_graph(cfg, model, {'preprocessing': {}}, file, GraphOptions(shape=(100, 150)))
    images = torch.randn(1, 5, 90, 170)
    found = predicted(model, images)
    assert (found.bboxes[:, 0] == found.bboxes[:, 2]).any()
    for load in RUNTIMES.values():
        outputs = load(file)(images)
        assert np.isfinite(outputs[3]).all()
        assert_same_detections(outputs, found.bboxes, found.scores, found.labels, found.masks)


def test_half_precision_keeps_the_boxes_of_a_wide_image(exported, model):
    """float16 would round these coordinates to whole pixels, or to even ones."""
    graph = onnx.load(exported[0])
    convert_to_half(graph)
    onnx.save(graph, 'half.onnx')
    assert check(Path('half.onnx'), model, HALF_TOLERANCE) > 1e-5
    images = torch.nn.functional.pad(torch.randn(1, 3, 64, 200), (2400, 0))
    expected = predicted(model, images).bboxes
    for load in RUNTIMES.values():
        boxes = torch.tensor(load(Path('half.onnx'))(images)[0])
        far = boxes[boxes[:, 0] > 2048]
        assert torch.cdist(far, expected, p=torch.inf).amin(dim=1).median() < 0.1


@pytest.mark.parametrize(
    ('key', 'value', 'reason'),
    [
        ('test_cfg.rcnn.nms.type', 'soft_nms', 'soft_nms'),
        ('test_cfg.rcnn.nms.class_agnostic', True, 'class_agnostic'),
        ('test_cfg.rpn.nms_pre', -1, 'nms_pre=-1'),
        ('rpn_head.loss_cls.use_sigmoid', False, 'softmax'),
        ('rpn_head.bbox_coder.add_ctr_clamp', True, 'add_ctr_clamp'),
        ('roi_head.bbox_head.bbox_coder.type', 'LegacyDeltaXYWHBBoxCoder', 'LegacyDelta'),
        ('roi_head.bbox_head.loss_cls', dict(type='SeesawLoss', num_classes=3), 'SeesawLoss'),
        ('roi_head.mask_roi_extractor.type', 'GenericRoIExtractor', 'GenericRoIExtractor'),
        ('roi_head.bbox_roi_extractor.roi_layer.aligned', False, 'aligned=False'),
        ('roi_head', dict(type='DoubleHeadRoIHead', reg_roi_scale_factor=1.3), 'DoubleHeadRoIHead'),
    ],
)
def test_what_the_graph_would_get_wrong_is_named(key, value, reason):
    cfg = Config.fromfile(DEMO)
    cfg.merge_from_dict({f'model.{key}': value})
    obstacle = EXPORTER.obstacle(model_of(with_stock_parts(cfg)), '.onnx')
    assert 'has no boxes' in obstacle and reason in obstacle


def test_htc_is_not_taken_for_a_cascade():
    cfg = cascade_config()
    cfg.model.type, cfg.model.roi_head.type = 'HybridTaskCascade', 'HybridTaskCascadeRoIHead'
    assert 'HybridTaskCascadeRoIHead' in EXPORTER.obstacle(model_of(cfg), '.onnx')


def test_a_one_stage_detector_gives_feature_maps_and_says_so():
    cfg = cascade_config()
    head = dict(type='RetinaHead', num_classes=3, in_channels=8, feat_channels=8, stacked_convs=1)
    parts = {name: cfg.model[name] for name in ('data_preprocessor', 'backbone', 'neck')}
    cfg.model = dict(parts, type='RetinaNet', bbox_head=head)
    model, images = model_of(cfg), torch.randn(2, 5, 64, 96)
    report = export_graph(cfg, model, {}, Path('a.onnx'), GraphOptions(shape=(64, 96)))
    assert 'no boxes, only feature maps, because the graph does not reproduce RetinaNet' in report
    run, metadata = load_exported(Path('a.onnx'), '.onnx')
    assert metadata['outputs'] == [f'features{i}' for i in range(5)]
    torch.testing.assert_close(run(images), model.extract_feat(images), rtol=1e-4, atol=1e-4)
