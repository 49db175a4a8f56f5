import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from mmengine.config import Config
from mmengine.hooks import IterTimerHook
from mmpretrain.evaluation import Accuracy
from PIL import Image

from rdnet_mm.cfg.options import apply_options
from rdnet_mm.cfg.read import read_config
from rdnet_mm.engine.build import model_of
from rdnet_mm.engine.training.loops import StepLoop
from rdnet_mm.experiments import compare, run_record
from tests.helpers import cli, cli_error, last_checkpoint, log_of, weights

TIMM = 'timm/test_resnet'


@pytest.fixture
def command(demos):
    shutil.copytree(demos['cls'].root, 'data')
    options = '--data-root', 'data', '--max-iters', 2, '--no-pretrained', '--out', 'out'
    return 'compare', demos['cls'].config, *options, '--backbones', 'keep', TIMM


@pytest.fixture
def started(monkeypatch):
    """Runs each training in this process, which saves its imports. Lists their work folders."""
    folders = []

    def run_here(*arguments):
        folders.append(Path(arguments[3]).relative_to('out').as_posix())
        cli(*arguments)
        return 0

    monkeypatch.setattr(compare, 'run_command', run_here)
    return folders


def results():
    return json.loads(Path('out/results.json').read_text())


def test_each_score_is_that_of_its_checkpoint_and_more_seeds_keep_the_runs(
    command, started, capsys
):
    cli(*command, '--seeds', 1)
    assert 'One seed cannot show' in capsys.readouterr().out
    assert results()['differences'][0]['p'] is None
    cli(*command, '--seeds', 2, '--metric', 'loss')
    assert started == [f'{name}/seed_{i}' for i in (0, 1) for name in ('keep', 'timm_test_resnet')]
    assert 'the noise (p = ' in capsys.readouterr().out

    row, config = results()['backbones'][TIMM], 'out/timm_test_resnet/config.py'
    cli('test', config, 'out/timm_test_resnet/seed_1', '--out', 'm.json', '--out-item', 'metrics')
    assert row['scores'][1] == pytest.approx(json.loads(Path('m.json').read_text())['loss'])
    assert row['std'] == pytest.approx(abs(row['scores'][0] - row['scores'][1]) / 2**0.5)
    ours, theirs = Config.fromfile(config), Config.fromfile('out/keep/config.py')
    assert row['parameters'] == sum(p.numel() for p in model_of(ours).parameters())
    for key in 'train_dataloader', 'val_dataloader', 'param_scheduler', 'total_batch':
        assert ours[key] == theirs[key]
    assert ours.optim_wrapper.optimizer == theirs.optim_wrapper.optimizer
    assert Image.open('out/comparison.png').width > 1000

    Path('out/results.json').write_text('my notes')
    assert 'has been edited' in cli_error(*command)


def test_a_stopped_comparison_goes_on_where_it_was(command, started, monkeypatch):
    def stop_in_the_second_run(self, runner, **_):
        if len(started) == 2:
            os.kill(os.getpid(), signal.SIGTERM)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match='143'):
        patch.setattr(IterTimerHook, 'before_train_iter', stop_in_the_second_run)
        cli(*command, '--seeds', 1)
    cli(*command, '--seeds', 1)
    folder = 'out/timm_test_resnet'
    assert started == ['keep/seed_0', *['timm_test_resnet/seed_0'] * 2]
    assert 'after step 1 of 2' in log_of(f'{folder}/seed_0')
    cli('train', f'{folder}/config.py', '--seed', 0, '--work-dir', 'unbroken')
    resumed, unbroken = (weights(last_checkpoint(run)) for run in (f'{folder}/seed_0', 'unbroken'))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


def test_a_run_has_a_process_of_its_own_and_a_changed_setting_is_refused(command):
    command = *command[:-1], '--seeds', 1
    ballast = torch.ones(2**29)  # 2 GiB, which is not the run's
    cli(*command)
    del ballast
    assert 2**27 < results()['backbones']['keep']['peak_bytes'] < 2**31

    assert 'max_steps changed' in cli_error(*command, '--max-iters', 3, '--overwrite')
    faster = '--cfg-options', 'optim_wrapper.optimizer.lr=1'
    assert 'optim_wrapper changed' in cli_error(*command, *faster)
    next(Path('data/train/disc').iterdir()).unlink()
    assert "the data's files changed" in cli_error(*command)


def test_training_time_leaves_out_the_metrics_and_a_nan_is_no_score(command, started, monkeypatch):
    clock, compute, step = [0], Accuracy.compute_metrics, StepLoop.step

    def slow_metrics(self, results):
        clock[0] += 1000
        return {**compute(self, results), 'diverged': float('nan')}

    def counted_step(*arguments):
        clock[0] += 1
        return step(*arguments)

    monkeypatch.setattr(run_record, 'perf_counter', lambda: clock[0])
    monkeypatch.setattr(Accuracy, 'compute_metrics', slow_metrics)
    monkeypatch.setattr(StepLoop, 'step', counted_step)
    command = *command[:-1], '--seeds', 1, '--cfg-options', 'train_cfg.val_interval=1'
    cli(*command)
    assert clock[0] > 2000 and results()['backbones']['keep']['train_seconds'] == 2
    assert 'seed_0 has no finite score' in cli_error(*command, '--metric', 'accuracy/diverged')


def test_without_pretrained_weights_no_backbone_is_frozen(demos):
    cfg = apply_options(read_config(str(demos['det'].config)), (), str(demos['det'].root))
    cfg.model.backbone.frozen_stages = 2
    for candidate in compare.prepare(cfg, ['keep', TIMM], Path('out'), False, False):
        backbone = model_of(Config.fromfile(candidate.config_file)).backbone.train()
        assert all(module.training for module in backbone.modules())
        assert all(parameter.requires_grad for parameter in backbone.parameters())


@pytest.mark.parametrize(
    ('name', 'reason'),
    [('timm/test_vit', 'strides'), ('timm/resnet_18', 'Did you mean'), (TIMM, 'twice')],
)
def test_a_bad_backbone_is_refused_before_any_training(command, name, reason):
    assert reason in cli_error(*command, name)
    assert not Path('out').exists()


def test_weights_that_cannot_be_had_are_refused_before_any_training(command, server):
    assert 'Could not download' in cli_error(
        *(part for part in command if part != '--no-pretrained')
    )
    assert not Path('out').exists()
