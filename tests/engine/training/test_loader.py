"""Data workers, and the check of each sample's labels."""

import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.registry import DATA_SAMPLERS, TRANSFORMS
from mmengine.structures import InstanceData, PixelData
from PIL import Image

from rdnet_mm.cli.common import load_config
from rdnet_mm.engine.build import model_of
from rdnet_mm.engine.training import hooks
from rdnet_mm.engine.training import loader as train_loader
from rdnet_mm.errors import UserError
from rdnet_mm.tasks import task_of
from rdnet_mm.tasks.label_check import LabelCheck
from tests.engine.tiny_runs import (
    assert_same_weights,
    boxes,
    build,
    steps_of,
    stop_at,
    tiny_config,
    train,
)
from tests.helpers import ROOT, last_checkpoint, log_of, shell

pytestmark = pytest.mark.stack
FLIP = dict(type='RandomFlip', prob=0.5)
cpu_only = pytest.mark.skipif(torch.cuda.is_available(), reason='only a CPU is exact')


@TRANSFORMS.register_module(force=True)
class NoteProcess:
    def __call__(self, results):
        Path(f'{os.getpid()}.pid').touch()
        return results


@cpu_only
@pytest.mark.parametrize(('persistent', 'processes'), [(True, 1), (False, 3)])
def test_workers_live_as_long_as_the_loader_says_and_change_no_result(demos, persistent, processes):
    loader = dict(num_workers=1, persistent_workers=persistent)
    others = multiprocessing.active_children()
    runner = train(tiny_config(boxes(demos, FLIP, dict(type='NoteProcess')), loader=loader))
    assert len(list(Path().glob('*.pid'))) == processes
    assert set(multiprocessing.active_children()) <= set(others)
    assert_same_weights(runner, train(tiny_config(boxes(demos, FLIP)), 'alone'), rtol=0, atol=0)


@pytest.mark.parametrize(
    ('cores', 'ranks', 'workers'), [(1, 1, 1), (8, 1, 7), (64, 8, 7), (96, 1, 16)]
)
def test_workers_are_sized_to_each_ranks_cores(monkeypatch, cores, ranks, workers):
    monkeypatch.setattr(os, 'sched_getaffinity', lambda _: range(cores), raising=False)
    monkeypatch.setenv('LOCAL_WORLD_SIZE', str(ranks))
    assert train_loader.workers_for_cores() == workers


@DATA_SAMPLERS.register_module(force=True)
class GloballyRandomSampler:
    """Draws as it goes from NumPy's own generator, as `GroupMultiSourceSampler` does."""

    def __init__(self, dataset, seed):
        self.size = len(dataset)

    def __len__(self):
        return self.size

    def __iter__(self):
        return (np.random.randint(self.size) for _ in range(self.size))


def test_a_sampler_that_draws_from_the_global_generator_resumes_exactly(demos):
    loader = dict(sampler=dict(type='GloballyRandomSampler'))
    cfg = tiny_config(boxes(demos, FLIP), loader=loader, total_batch=None)
    unbroken, first = steps_of(train(cfg, 'unbroken')), steps_of(stop_at(5, cfg))
    assert first + steps_of(train(cfg, resume='auto')) == unbroken
    assert len({tuple(step['images']) for step in unbroken}) == 9


@cpu_only
def test_a_worker_killed_in_the_middle_of_a_step_costs_no_step(demos):
    cfg = tiny_config(boxes(demos, FLIP), loader=dict(num_workers=1, persistent_workers=True))
    runner, others = build(cfg), set(multiprocessing.active_children())

    def kill(*_):
        if runner.iter == 4:
            (worker,) = set(multiprocessing.active_children()) - others
            os.kill(worker.pid, signal.SIGKILL)
            os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)

    runner.model.conv.register_forward_hook(kill)
    with pytest.raises(UserError, match=r'(?s)A data worker was killed by signal.*--resume'):
        runner.train()
    assert last_checkpoint('run').name == 'interim_5.pth'
    assert_same_weights(train(cfg, resume='auto'), train(cfg, 'unbroken'), rtol=0, atol=0)


@pytest.mark.slow
def test_a_file_that_one_rank_cannot_read_costs_no_step_on_any_rank(demos):
    shutil.copytree(demos['cls'].root, 'data')
    Path('vanish.py').write_text(
        'import pathlib\nfrom mmengine.hooks import Hook\nfrom mmengine.registry import HOOKS\n'
        '@HOOKS.register_module()\nclass Vanish(Hook):\n'
        '    def before_train(self, runner):\n'
        "        pathlib.Path(runner.train_dataloader.dataset.get_data_info(9)['img_path'])"
        '.unlink(missing_ok=True)\n'
    )
    Path('config.py').write_text(
        f'_base_ = {str(demos["cls"].config)!r}\n'
        "custom_imports = dict(imports=['rdnet_mm.plugin', 'vanish'])\n"
        "custom_hooks = [dict(type='Vanish')]\n"
        'train_dataloader = dict(sampler=dict(shuffle=False))\n'
    )
    flags = '--data-root', 'data', '--work-dir', 'run', '--total-batch', 4, '--no-validate'
    path = os.pathsep.join([str(Path.cwd()), str(ROOT)])
    output = shell(
        ROOT / 'tools/dist_train.sh', 'config.py', 2, *flags, check=False, PYTHONPATH=path
    )
    assert 'Cannot read data/train/' in output  # the tenth image is rank 1's, in step 3
    assert last_checkpoint('run').name == 'interim_2.pth'


@pytest.mark.parametrize(('loading', 'said'), [(3, '75%'), (0.1, None)])
def test_the_log_says_once_if_training_waits_for_the_loader(demos, monkeypatch, loading, said):
    clock = [0.0]

    monkeypatch.setattr(train_loader, 'monotonic', lambda: clock[0])
    monkeypatch.setattr(hooks, 'monotonic', lambda: clock[0])
    runner = build(tiny_config(boxes(demos), epochs=20, default_hooks=dict(checkpoint=None)))
    runner.model.register_forward_pre_hook(lambda *_: clock.append(clock.pop() + 1))
    collate = runner.train_dataloader.collate_fn
    runner.train_dataloader.collate_fn = lambda batch: (
        clock.append(clock.pop() + loading) or collate(batch)
    )
    runner.train()
    lines = [line for line in log_of('run').splitlines() if 'waits for the data loader' in line]
    assert [line.split('loader ')[1].split()[0] for line in lines] == [said] * bool(said)


def test_a_label_out_of_range_names_its_mask_and_costs_no_step(demos, monkeypatch):
    monkeypatch.setattr('rdnet_mm.tasks.dataset_check.QUICK_SAMPLES', 2)
    shutil.copytree(demos['seg'].root, 'data')
    mask = np.array(Image.open(path := 'data/masks/train/0005.png'))
    mask[0, :2] = 255, 4
    Image.fromarray(mask).save(path)
    options = 'train_dataloader.num_workers=1', 'train_dataloader.sampler.shuffle=False'
    flags = '--data-root', 'data', '--total-batch', 2, '--no-validate', '--cfg-options', *options
    message = demos['seg'].train_error(*flags)
    assert f'{path} has the label 4, but the model has 4 classes' in message
    assert 'Traceback' not in message and last_checkpoint('run').name == 'interim_2.pth'


def labelled(scope, label):
    (labels,) = task_of(dict(default_scope=scope)).random_batch(1, (32, 32), 2)['data_samples']
    labels.set_metainfo(dict(img_path='my.png'))
    if scope == 'mmseg':
        labels.gt_sem_seg = PixelData(data=torch.tensor([[[0, label]]]))
    elif scope == 'mmdet':
        labels.gt_instances = InstanceData(labels=torch.tensor([0, label]))
    else:
        labels.set_gt_label(label)
    return dict(data_samples=labels)


@pytest.mark.parametrize(
    ('name', 'right', 'wrong'),
    [
        (ROOT / 'configs/demo/det.py', [2], [3, -1]),
        (ROOT / 'configs/demo/cls.py', [2], [3, -1]),
        (ROOT / 'configs/demo/seg.py', [3, 255], [4, -1, 254]),
        ('mmdet::yolox/yolox_tiny_8xb8-300e_coco.py', [79], [80]),
        ('mmseg::stdc/stdc1_4xb12-80k_cityscapes-512x1024.py', [18, 255], [19]),
        ('mmseg::ocrnet/ocrnet_hr18s_4xb2-40k_cityscapes-512x1024.py', [18], [19]),
    ],
    ids=['det', 'cls', 'seg', 'one-stage', 'a head for edges', 'a cascade'],
)
def test_labels_are_held_to_the_classes_of_any_head(name, right, wrong):
    cfg = load_config(str(name))
    check = LabelCheck(model_of(cfg))
    for label in right:
        check(labelled(cfg.default_scope, label))
    for label in wrong:
        with pytest.raises(UserError, match=f'my.png has the label {label},'):
            check(labelled(cfg.default_scope, label))
