"""`rdnet_mm.load` and `rdnet_mm.train`, with no help from the tests in resetting mmengine."""

import inspect
import logging
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS, DefaultScope

import rdnet_mm
from rdnet_mm.engine.training.run import TrainFlags
from rdnet_mm.errors import UserError
from tests.helpers import ROOT, cli, last_checkpoint, log_of, python, weights

TINY = ROOT / 'tests/fixtures/format_1/config.py'
SMALL = ['total_batch=2', 'train_dataloader.batch_size=2']


def test_importing_the_package_imports_no_library():
    code = 'import sys, rdnet_mm; rdnet_mm.load, rdnet_mm.train; print(*sys.modules)'
    assert not {'torch', 'numpy', 'mmengine'} & set(python(code).split())


def test_train_takes_every_flag_and_gives_what_the_command_does(demos):
    assert {flag.name for flag in fields(TrainFlags)} < set(
        inspect.signature(rdnet_mm.train).parameters
    )
    run = rdnet_mm.train(TINY, data_root=demos['cls'].root, work_dir=Path('a'), max_iters=2, seed=3)
    cli('train', TINY, *demos['cls'].args('b'), '--max-iters', 2, '--seed', 3)
    torch.testing.assert_close(weights(run.checkpoint), weights(last_checkpoint('b')))
    assert run.metrics == {}


def test_tasks_in_turn_within_one_second_keep_to_themselves(demos, monkeypatch):
    format_time = time.strftime
    monkeypatch.setattr(time, 'strftime', lambda form, *_: format_time(form, time.gmtime(0)))
    handlers = list(map(signal.getsignal, (signal.SIGINT, signal.SIGTERM)))
    logger, models = logging.getLogger('rdnet_mm'), {}
    before = list(logger.handlers), logger.propagate, torch.backends.cudnn.benchmark

    def train(task, folder):
        config = Path(folder, 'source/same_name.py')
        config.parent.mkdir(parents=True, exist_ok=True)
        config.write_text(f'_base_ = {str(demos[task].config)!r}')
        places = dict(data_root=demos[task].root, work_dir=f'{folder}/run')
        run = rdnet_mm.train(config, **places, max_iters=1, cfg_options=SMALL)
        models[task] = rdnet_mm.load(run.checkpoint)
        return run.metrics

    assert 'mIoU' in train('seg', 'a')
    first_log = log_of('a/run')
    with ThreadPoolExecutor(1) as pool:
        metrics = pool.submit(train, 'cls', 'b').result()
    assert log_of('a/run') == first_log and 'mIoU' not in metrics
    assert f'accuracy/top1: {metrics["accuracy/top1"]:.4f}' in log_of('b/run')
    assert Path('b/run/19700101_000000/vis_data/scalars.json').is_file()
    assert train('cls', 'b') == metrics  # the folder is free again

    image = np.zeros((70, 90, 3), np.uint8)
    assert next(models['seg'](image)).labels.pixels.shape == (70, 90)
    assert len(next(models['cls'](image)).labels.classes) == 3
    assert DefaultScope.get_current_instance() is None
    assert handlers == list(map(signal.getsignal, (signal.SIGINT, signal.SIGTERM)))
    assert before == (logger.handlers, logger.propagate, torch.backends.cudnn.benchmark)


@HOOKS.register_module()
class _AfterFirstStep(Hook):
    action = None

    def after_train_iter(self, runner, **_):
        if runner.iter == 0:
            type(self).action()


def train_and(action, demos, monkeypatch, **flags):
    monkeypatch.setattr(_AfterFirstStep, 'action', action)
    hook = "custom_hooks = [dict(type='_AfterFirstStep')]"
    Path('hooked.py').write_text(f'_base_ = {str(TINY)!r}\n{hook}')
    return rdnet_mm.train('hooked.py', data_root=demos['cls'].root, **flags)


def test_an_interrupted_run_is_saved_and_resumes(demos, monkeypatch):
    with pytest.raises(KeyboardInterrupt):
        train_and(lambda: signal.raise_signal(signal.SIGINT), demos, monkeypatch)
    assert train_and(None, demos, monkeypatch, resume=True).checkpoint.endswith('iter_4.pth')
    # A request to stop is read at the start of the next step.
    assert 'after step 2 of 4' in log_of('work_dirs/hooked')


def test_a_second_run_at_the_same_time_is_refused(demos, monkeypatch):
    refusals = []

    def train_again():
        with ThreadPoolExecutor(1) as pool:
            refusals.append(pool.submit(rdnet_mm.train, 'hooked.py').exception())

    train_and(train_again, demos, monkeypatch, max_iters=1)
    assert 'Another thread' in str(*refusals)


@pytest.mark.parametrize(
    'flags',
    [dict(max_iters=0), dict(batch_size='4'), dict(cfg_options={'a': 1}), dict(amp=1, no_amp=1)],
)
def test_a_bad_value_is_named(flags):
    with pytest.raises(UserError, match=next(iter(flags))):
        rdnet_mm.train(TINY, **flags)
