"""Whole models made of our fast parts, against the same weights in the stock parts."""

from copy import deepcopy

import pytest
import torch
from mmengine.config import Config

from rdnet_mm.cfg.walk import nodes
from rdnet_mm.engine.build import model_of, with_stock_parts
from rdnet_mm.nn import LCFNet, RDNet, rdnet_channels
from rdnet_mm.tasks import task_named, task_of
from tests.helpers import EXACT, ROOT, TINY, randomise, relative_error
from tests.models.detection import fix_sampling

pytestmark = pytest.mark.stack


def pair(cfg):
    ours, stock = randomise(model_of(cfg)), model_of(with_stock_parts(cfg))
    stock.load_state_dict(ours.state_dict())
    assert not any('rdnet_mm' in type(m).__module__ for m in list(stock.children())[2:])
    return ours, stock


def narrow(name, width):
    """A shipped config on the tiny backbone, with heads just wide enough for Winograd."""
    cfg = Config.fromfile(ROOT / f'configs/{name}.py')
    cfg.model.backbone.arch = TINY
    for node in nodes(cfg.model):
        node.update({k: 128 for k, v in node.items() if k.endswith('channels') and v == width})
        node.update({k: 5 for k in node.keys() & {'num_classes'}})
    return cfg


def upernet():
    cfg, channels = narrow('upernet_rdnet_t_ade20k', 512), rdnet_channels(TINY)
    cfg.model.decode_head.in_channels, cfg.model.auxiliary_head.in_channels = channels, channels[2]
    cfg.model.data_preprocessor.size = (101, 117)
    cfg.model.test_cfg.update(crop_size=(64, 80), stride=(41, 50))
    return cfg


def detector(name):
    cfg = narrow(name, 256)
    cfg.model.neck.in_channels = rdnet_channels(TINY)
    for stage in nodes(cfg.model.train_cfg.rcnn):
        stage.update({k: 16 for k in stage.keys() & {'num'}})
    if cfg.model.train_cfg.rpn.allowed_border >= 0:
        # mmdet numbers the inside anchors alone, so fixed keys would draw others. Take them all.
        cfg.model.train_cfg.rpn.sampler.num = 4000
    return cfg


@pytest.mark.parametrize(
    'make',
    [
        upernet,
        lambda: detector('mask_rcnn_rdnet_t_1x_coco'),
        lambda: detector('cascade_mask_rcnn_rdnet_t_3x_coco'),
    ],
    ids=['upernet', 'mask_rcnn', 'cascade'],
)
def test_losses_and_gradients_equal_stock(make, monkeypatch):
    fix_sampling(monkeypatch)
    cfg, results = make(), []
    batch = task_of(cfg).random_batch(2, (101, 117), 5)
    for model in pair(cfg):
        torch.manual_seed(1)
        data = model.data_preprocessor(deepcopy(batch), True)
        loss, _ = model.parse_losses(model(**data, mode='loss'))
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        results.append((loss.detach(), torch.cat([g.flatten() for g in gradients])))
    assert relative_error(results[0][0], results[1][0]) < 1e-5
    assert relative_error(results[0][1], results[1][1]) < 1e-3  # in float32, some ReLUs flip


@pytest.mark.parametrize('shape', [(101, 117), (50, 200), (64, 80)])
def test_sliding_windows_predict_what_stock_does(shape, device):
    ours, stock = (model.double().to(device).eval() for model in pair(upernet()))
    x = torch.randn(2, 3, *shape, dtype=torch.float64, device=device)
    samples = task_named('seg').random_batch(2, (155, 133), 5)['data_samples']
    with torch.no_grad():
        expected, got = stock.predict(x, deepcopy(samples)), ours.predict(x, deepcopy(samples))
        ours.test_cfg.keep_logits = True
        asked = ours.predict(x, deepcopy(samples))
    for a, b, c in zip(got, asked, expected, strict=True):
        assert torch.equal(a.pred_sem_seg.data, c.pred_sem_seg.data) and 'seg_logits' not in a
        torch.testing.assert_close(b.seg_logits.data, c.seg_logits.data, **EXACT)


def test_the_validation_loss_is_that_of_the_stock_logits():
    ours, stock = (model.eval() for model in pair(upernet()))
    batch = task_named('seg').random_batch(1, (70, 90), 5)
    batch['data_samples'][0].gt_sem_seg.data[:, :9] = 255
    with torch.no_grad():
        (got,), (expected,) = (model.val_step(deepcopy(batch)) for model in (ours, stock))
    logits, labels = expected.seg_logits.data[None], expected.gt_sem_seg.data
    loss = torch.nn.functional.cross_entropy(logits, labels, ignore_index=255, reduction='sum')
    assert relative_error(got.summed_loss, loss) < 1e-5


@pytest.mark.skipif(torch.__version__ < '2.4', reason='its compiler and export are immature')
def test_upernet_compiles_and_exports_as_one_graph():
    model = randomise(model_of(upernet())).eval()
    x = torch.randn(2, 3, 67, 75)
    expected = model(x)
    compiled = torch.compile(model, backend='eager', fullgraph=True)(x)
    exported = torch.export.export(model, (x,)).module()(x)
    for got in compiled, exported:
        assert relative_error(got, expected) < 1e-5
    gradients = [
        torch.autograd.grad(y.sum(), model.backbone.stem.conv.weight) for y in (compiled, expected)
    ]
    assert relative_error(gradients[0][0], gradients[1][0]) < 1e-3


@pytest.mark.skipif(torch.__version__ < '2.4', reason='its compiler and export are immature')
@pytest.mark.parametrize('make', [lambda: RDNet(TINY), lambda: LCFNet(dict(depths=(1,) * 4))])
def test_changing_image_sizes_do_not_recompile(make):
    graphs = []
    torch.compiler.reset()
    model = torch.compile(make(), backend=lambda graph, _: graphs.append(graph) or graph.forward)
    for height, width in (96, 128), (160, 192), (224, 96), (128, 256), (192, 160):
        model(torch.randn(2, 3, height, width))
    assert len(graphs) == 2
