"""`--batch-size auto`, on a GPU whose memory the tests set."""

import gc
import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from rdnet_mm.cli.common import load_config
from rdnet_mm.engine.training import auto_batch
from rdnet_mm.engine.training.loader import workers_for_cores
from rdnet_mm.weights.zoo import CONFIG_DIR
from tests.engine.tiny_runs import assert_same_weights, boxes, build, stop_at, tiny_config, train
from tests.helpers import ROOT, last_checkpoint, log_of, shell, weights

QUICK = '--max-iters', 1, '--no-validate'
LARGE = dict(type='Resize', scale=(256, 256))


def automatic(demos, *steps, **options):
    settings = dict(auto_loader=dict(batch_size=4), total_batch=12, epochs=2)
    return tiny_config(boxes(demos, LARGE, *steps), **{**settings, **options})


def chosen(runner):
    return runner.train_loop.plan.largest


def forgetful(runner):
    """The model's notes of its inputs would fill the device."""
    runner.model.register_forward_hook(lambda model, *_: model.calls.clear())
    return runner


def peak_of(cfg, size):
    runner = forgetful(
        build(cfg, f'by_{size}', auto_loader=None, **{'train_dataloader.batch_size': size})
    )
    peaks = []  # read at the end of the backward pass, since each line of the log resets the peak
    runner.model.conv.weight.register_hook(
        lambda _: peaks.append(torch.cuda.max_memory_allocated())
    )
    before = settled_memory()
    runner.train()
    return max(peaks) - before


def settled_memory():
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_allocated()


@pytest.mark.gpu
@pytest.mark.parametrize('size', [3, 6, 12])
def test_it_takes_the_largest_micro_batch_that_fits(demos, pretend_gpu, size):
    cfg = automatic(demos, epochs=1)
    needed = peak_of(cfg, size)
    runner = forgetful(build(cfg))
    pretend_gpu.capacity = settled_memory() + int(1.25 * needed)
    runner.train()
    assert chosen(runner) == size


@pytest.mark.gpu
def test_a_resume_keeps_the_choice_on_a_larger_gpu(demos, pretend_gpu, monkeypatch):
    cfg = automatic(demos)
    with monkeypatch.context() as patch:
        patch.setattr(auto_batch, 'FILL', 1e-6)
        assert chosen(stop_at(1, cfg)) == 2
    assert chosen(train(cfg, resume='auto')) == 2
    assert chosen(train(cfg, 'fresh')) == 12


@pytest.mark.gpu
def test_the_search_changes_nothing_that_the_run_goes_on_to_use(demos, pretend_gpu):
    mosaic = dict(type='CachedMosaic', img_scale=(32, 32))
    cfg = automatic(demos, mosaic)
    resize = dict(type='BatchSyncRandomResize', random_size_range=(32, 96), interval=1)
    cfg.model.data_preprocessor.batch_augments = [resize]
    stated = train(cfg, 'stated', **{'train_dataloader.batch_size': 12})
    assert 'as many as fit' not in log_of('stated')
    runner = train(cfg)
    assert 'Each GPU takes 12 image(s) at once: as many as fit' in log_of('run')
    assert_same_weights(runner, stated, rtol=0, atol=0)

    def generators():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = generators()
    auto_batch.largest_batch(runner)
    assert generators() == before


def test_a_detector_is_tried_on_more_than_its_worst_batch(demos):
    shutil.copytree(demos['det'].root, 'data')
    coco = json.loads(Path('data/train.json').read_text())
    for image, size in zip(coco['images'][5:7], [(96, 300), (200, 96)], strict=True):
        Image.new('RGB', size).save(Path('data/train', image['file_name']))
        image['width'], image['height'] = size
    crowded = coco['annotations'][-1]
    coco['annotations'] += [dict(crowded, id=1000 + i) for i in range(20)]
    Path('data/train.json').write_text(json.dumps(coco))
    most = sum(a['image_id'] == crowded['image_id'] for a in coco['annotations'])
    loader = build(tiny_config(dict(boxes(demos), data_root='data'))).train_dataloader
    for positives, objects in (4, most), (128, 128):
        model = dict(train_cfg=dict(sampler=dict(num=4 * positives, pos_fraction=0.25)))
        sample = auto_batch.heaviest_sample(loader, model)
        assert sample['inputs'].shape == (3, 300, 300)
        assert len(sample['data_samples'].gt_instances) == objects


@pytest.mark.gpu
@pytest.mark.parametrize('task', ['seg', 'det', 'cls'])
def test_the_flag_fills_the_device_for_each_task(demos, pretend_gpu, task, monkeypatch):
    monkeypatch.setenv('RDNET_MM_FAST', 'never')  # the kernels' interpreter is slow
    flags = '--total-batch', 4, '--cfg-options', 'train_dataloader.batch_size=2'
    demos[task].train('run', *QUICK, '--batch-size', 'auto', *flags)
    assert 'Total batch 4: 1 device(s) × 4 image(s)\n' in log_of('run')


@pytest.mark.gpu
@pytest.mark.parametrize(
    'stated', [('--batch-size', 8), ('--cfg-options', 'train_dataloader.batch_size=8')]
)
def test_a_stated_size_holds_even_if_it_is_the_default(demos, pretend_gpu, stated):
    defaults = '--cfg-options', 'auto_loader.batch_size=8', 'auto_loader.num_workers=0'
    demos['seg'].train('run', *QUICK, '--total-batch', 16, *defaults, *stated)
    assert '8 image(s) × 2 micro-batches' in log_of('run')
    assert f'has {workers_for_cores()} data worker(s)' in log_of('run')


UNEQUAL_DEVICES = """
import os, torch
from rdnet_mm.engine.training import auto_batch
from rdnet_mm.engine.training import runner

runner.RecipeRunner._is_automatic = lambda _, setting: setting == 'batch_size'
for name in 'reset_peak_memory_stats memory_allocated max_memory_allocated current_device'.split():
    setattr(torch.cuda, name, lambda: 0)
torch.cuda.get_rng_state = torch.cuda.set_rng_state = lambda *_: None
measure = auto_batch._peak_memory
auto_batch._peak_memory = lambda run, x, size, **how: measure(run, x, size, **how) + 100 * size
auto_batch._budget = lambda *_: 350 if os.environ['RANK'] == '1' else 10_000
"""
LAUNCH, TWELVE = ROOT / 'tools/dist_train.sh', (*QUICK, '--total-batch', 12)


def train_on_unequal_ranks(demo, *flags):
    Path('auto.py').write_text(
        f'_base_ = {str(demo.config)!r}\n'
        "custom_imports = dict(imports=['rdnet_mm.plugin', 'unequal'])"
    )
    path = os.pathsep.join([str(Path.cwd()), str(ROOT)])
    shell(LAUNCH, 'auto.py', 2, *demo.args('auto'), *TWELVE, *flags, PYTHONPATH=path)


@pytest.mark.slow
def test_ranks_agree_on_what_fits_the_smallest_device(demos):
    """Two CPU ranks run the search through DDP and SyncBN, with made-up readings of the memory."""
    Path('unequal.py').write_text(UNEQUAL_DEVICES)
    seg = demos['seg']
    train_on_unequal_ranks(seg)
    shell(LAUNCH, seg.config, 2, *seg.args('stated'), *TWELVE, '--batch-size', 3)
    assert '2 device(s) × 3 image(s) × 2 micro-batches' in log_of('auto')
    results = [weights(last_checkpoint(run)) for run in ('auto', 'stated')]
    torch.testing.assert_close(*results, rtol=0, atol=0)


UNUSED_AFTER_THE_SEARCH = """
from mmseg.models import EncoderDecoder

search = auto_batch.largest_batch

def search_then_leave_out_a_head(run):
    size = search(run)
    EncoderDecoder.with_auxiliary_head = False
    return size

auto_batch.largest_batch = search_then_leave_out_a_head
"""


@pytest.mark.slow
def test_a_parameter_that_the_search_used_may_go_unused_in_the_first_step(demos):
    Path('unequal.py').write_text(UNEQUAL_DEVICES + UNUSED_AFTER_THE_SEARCH)
    train_on_unequal_ranks(demos['seg'], '--cfg-options', 'find_unused_parameters=True')
    state = torch.load(last_checkpoint('auto'), weights_only=True)['optimizer']
    stepped, listed = len(state['state']), sum(len(g['params']) for g in state['param_groups'])
    assert listed - stepped == 5  # the head's conv, its norm's two, and its classifier's two


@pytest.mark.skipif(torch.cuda.is_available(), reason='is about machines with no GPU')
def test_a_cpu_keeps_the_configs_batch_size(demos):
    assert chosen(train(automatic(demos, epochs=1))) == 4


@pytest.mark.slow
def test_every_shipped_config_leaves_its_loader_to_the_runner():
    configs = {path.stem: load_config(str(path)) for path in CONFIG_DIR.glob('*.py')}
    fixed = [
        (name, setting)
        for name, cfg in configs.items()
        for setting in ('batch_size', 'num_workers')
        if not auto_batch.is_automatic(cfg, setting)
    ]
    assert configs and not fixed
