"""Whole detectors of fast parts: their results, their syncs and their graphs."""

from copy import deepcopy

import pytest
import torch
from mmengine.config import Config

from rdnet_mm.engine.build import model_of, with_stock_parts
from rdnet_mm.tasks import task_named
from tests.helpers import ROOT, randomise, relative_error
from tests.models.detection import fix_sampling, totals

pytestmark = pytest.mark.stack


def demo():
    cfg = Config.fromfile(ROOT / 'configs/demo/det.py')
    cfg.model.train_cfg.rcnn.sampler.num = 8
    cfg.model.test_cfg.update(rpn=dict(max_per_img=12), rcnn=dict(score_thr=0.0, max_per_img=4))
    return cfg


def pair(device):
    ours, stock = randomise(model_of(demo())), model_of(with_stock_parts(demo()))
    stock.load_state_dict(ours.state_dict())
    parts = stock, stock.roi_head, stock.data_preprocessor
    assert all(type(part).__module__.startswith('mmdet') for part in parts)
    return ours.to(device), stock.to(device)


def losses_of(model, batch):
    torch.manual_seed(1)  # for drop path
    return model(**model.data_preprocessor(deepcopy(batch), True), mode='loss')


def test_losses_gradients_and_predictions_equal_stock(device, monkeypatch):
    fix_sampling(monkeypatch)
    batch, results = task_named('det').random_batch(2, (60, 90), 3), []
    for model in pair(device):
        losses = totals(losses_of(model, batch))
        total = sum(value for name, value in losses.items() if 'loss' in name)
        gradients = torch.autograd.grad(total, list(model.parameters()))
        with torch.no_grad():
            found = [each.pred_instances for each in model.eval().test_step(deepcopy(batch))]
        results.append((losses, torch.cat([g.flatten() for g in gradients]), found))
    losses, gradients, found = zip(*results, strict=True)
    torch.testing.assert_close(*losses, rtol=1e-4, atol=1e-5)
    assert relative_error(*gradients) < 1e-3
    for ours, stock in zip(*found, strict=True):
        assert len(ours) == 4
        torch.testing.assert_close(dict(ours.items()), dict(stock.items()), rtol=1e-4, atol=1e-3)


def test_with_the_fast_paths_off_it_draws_what_stock_draws(monkeypatch):
    monkeypatch.setenv('RDNET_MM_FAST', 'never')
    batch, results = task_named('det').random_batch(2, (60, 90), 3), []
    for model in pair('cpu'):
        results.append(losses_of(model, batch))
    torch.testing.assert_close(*results)


@pytest.mark.gpu
def test_a_training_step_waits_twice(pretend_gpu):
    """Once for the number of proposals, and once for the boxes that were drawn."""
    model, batch = model_of(demo()).cuda(), task_named('det').random_batch(2, (60, 90), 3)
    # This fills the cache of anchors.
    model.rpn_head.predict(
        model.extract_feat(torch.zeros(1, 3, 64, 96).cuda()), batch['data_samples'][:1]
    )
    with pretend_gpu.counting_syncs() as syncs:
        with torch.autocast('cuda', torch.bfloat16):
            losses = losses_of(model, batch)
        model.parse_losses(losses)[0].backward()
    assert syncs.total() == 2, syncs


@pytest.mark.gpu
@pytest.mark.parametrize('extractor', ['Float32RoIExtractor', 'SingleRoIExtractor'])
def test_maps_stay_channels_last_only_for_parts_that_read_them_right(extractor):
    cfg = demo()
    cfg.model.roi_head.mask_roi_extractor.type = extractor
    maps = model_of(cfg).cuda().extract_feat(torch.zeros(1, 3, 64, 96).cuda())
    assert maps[0].is_contiguous() == (extractor == 'SingleRoIExtractor')


@pytest.mark.skipif(torch.__version__ < '2.5', reason='its compiler is immature')
def test_the_neck_and_the_rpn_compile_as_one_graph_for_all_sizes():
    model, graphs = randomise(model_of(demo())), []

    def run(maps):
        return model.rpn_head(model.neck(maps))

    torch.compiler.reset()
    compiled = torch.compile(
        run, backend=lambda graph, _: graphs.append(graph) or graph.forward, fullgraph=True
    )
    for height, width in (3, 5), (4, 7), (6, 4), (5, 9):
        sizes = [(c, height * 8 >> i, width * 8 >> i) for i, c in enumerate(model.neck.in_channels)]
        maps = [torch.randn(2, *size) for size in sizes]
        torch.testing.assert_close(compiled(maps), run(maps), rtol=1e-4, atol=1e-4)
    assert len(graphs) == 2  # the first size, then any
