"""Bad steps, bad files and bad validation set-ups, through the commands."""

import shutil
import struct
import zlib
from pathlib import Path

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from PIL import Image

from rdnet_mm.data.images import image_size
from rdnet_mm.engine.optim.wrapper import AutoAmpOptimWrapper
from rdnet_mm.engine.training.guard import StepGuard
from rdnet_mm.errors import UserError
from tests.helpers import cli, cli_error, last_checkpoint, log_of, weights

pytestmark = pytest.mark.stack


@HOOKS.register_module(force=True)
class Sabotage(Hook):
    """Spoils `steps` in the way that `kind` names."""

    def __init__(self, kind, steps, rank=0):
        self.kind, self.steps, self.rank = kind, steps, rank

    def before_train(self, runner):
        def spoil(x):
            active = runner.iter + 1 in self.steps and runner.rank == self.rank
            if active and self.kind == 'memory':
                torch.empty(2**50)
            return x * torch.nan if active else x

        stem = getattr(runner.model, 'module', runner.model).backbone.stem
        if self.kind == 'gradient':
            stem.conv.weight.register_hook(spoil)
        elif self.kind != 'validation':
            stem.register_forward_hook(lambda _module, _inputs, out: spoil(out))

    def before_val_iter(self, runner, **_):
        if self.kind == 'validation':
            raise RuntimeError('validation broke')


def sabotaged(demo, kind, steps, *flags):
    hook = dict(type='Sabotage', kind=kind, steps=list(steps))
    Path('bad.py').write_text(f'_base_ = {str(demo.config)!r}\ncustom_hooks = [{hook}]')
    return 'train', 'bad.py', *demo.args('run'), '--total-batch', 4, *flags


EVERY_STEP = '--cfg-options', 'default_hooks.checkpoint.interval=1'


@pytest.mark.parametrize('kind', ['activation', 'gradient'])
def test_a_bad_step_changes_no_weight_or_statistic_and_is_logged(demos, kind):
    flags = '--max-iters', 3, '--batch-size', 2, '--no-validate', *EVERY_STEP
    cli(*sabotaged(demos['seg'], kind, [2], *flags))
    first, second, third = (weights(f'run/iter_{step}.pth') for step in (1, 2, 3))
    torch.testing.assert_close(second, first, rtol=0, atol=0)
    assert third['decode_head.bottleneck.bn.num_batches_tracked'] == 4
    (line,) = (line for line in log_of('run').splitlines() if 'skipped' in line)
    assert 'Step 2 ' in line and line.count('.png') == 4


def test_a_run_of_bad_steps_stops_with_a_good_checkpoint(demos):
    message = cli_error(*sabotaged(demos['cls'], 'activation', range(4, 99), '--max-iters', 30))
    assert 'Step 13' in message and '10 in a row' in message
    assert all(tensor.isfinite().all() for tensor in weights(last_checkpoint('run')).values())


def test_weights_that_overflow_are_not_saved(demos):
    lr = 'optim_wrapper.optimizer.lr=1e30', 'optim_wrapper.optimizer.weight_decay=1e30'
    lr += ('param_scheduler=None',)
    assert 'not saved' in demos['cls'].train_error('--max-iters', 1, '--cfg-options', *lr)
    assert not list(Path('run').glob('*.pth*'))


def test_running_out_of_memory_says_what_to_change(demos):
    assert '--batch-size' in cli_error(*sabotaged(demos['cls'], 'memory', [2]))


def test_a_crash_in_validation_loses_no_step(demos):
    flags = '--max-iters', 9, '--cfg-options', 'train_cfg.val_interval=2'
    with pytest.raises(RuntimeError, match='validation broke'):
        cli(*sabotaged(demos['seg'], 'validation', [], *flags))
    assert last_checkpoint('run').name == 'interim_2.pth'
    resumed = demos['seg'].train('run', '--total-batch', 4, '--resume', *flags)
    curves = torch.load(resumed, weights_only=True)['message_hub']['runtime_info']['curves']
    assert [step for step, _ in curves['metrics']['mIoU']][:4] == [2, 4, 6, 8]


@pytest.mark.skipif(not hasattr(torch.amp, 'GradScaler'), reason='torch 2.1 scales only on a GPU')
@pytest.mark.parametrize(('scale', 'is_bad'), [(2.0, False), (1.0, True)])
def test_a_loss_scaler_excuses_overflow_only_while_it_can_scale_down(scale, is_bad):
    model = torch.nn.Linear(1, 1)
    model.weight.grad = torch.full((1, 1), torch.inf)
    wrapper = AutoAmpOptimWrapper(optimizer=torch.optim.SGD(model.parameters(), lr=1))
    wrapper.scaler = torch.amp.GradScaler('cpu', init_scale=scale)
    wrapper.scaler.scale(torch.ones(()))
    assert StepGuard(model).read({'loss': 1.0}, [0], wrapper.may_overflow())[1] is is_bad


@pytest.mark.parametrize(
    ('task', 'option', 'message'),
    [
        ('cls', 'val_evaluator.topk=(1,5)', 'A trial of validation failed'),
        ('seg', 'default_hooks.checkpoint.save_best=mAP', "save_best='mAP' is none of"),
        ('det', 'val_evaluator.ann_file=absent.json', 'absent.json'),
        ('cls', 'optim_wrapper.optimizer.type=Adamw', "no optimizer called 'Adamw'"),
        ('cls', 'optim_wrapper.optimizer.weight_dekay=0', 'weight_dekay'),
    ],
)
def test_a_mistake_in_the_config_shows_before_training(demos, task, option, message):
    assert message in demos[task].train_error('--cfg-options', option)
    assert '(train)' not in log_of('run')


@pytest.mark.parametrize('workers', [0, 2])
def test_an_image_that_the_quick_check_missed_is_named_and_costs_no_step(
    demos, workers, monkeypatch
):
    monkeypatch.setattr('rdnet_mm.tasks.dataset_check.QUICK_SAMPLES', 2)
    shutil.copytree(demos['seg'].root, 'data')
    Path('data/images/train/0005.png').write_bytes(b'junk')
    options = f'train_dataloader.num_workers={workers}', 'train_dataloader.sampler.shuffle=False'
    flags = '--data-root', 'data', '--total-batch', 2, '--cfg-options', *options
    message = demos['seg'].train_error(*flags)
    assert 'Cannot read data/images/train/0005.png' in message and 'Traceback' not in message
    assert last_checkpoint('run').name == 'interim_2.pth'


def png_claiming(path, side):
    Image.new('L', (1, 1)).save(path)
    data = bytearray(Path(path).read_bytes())
    data[16:24] = struct.pack('>II', side, side)
    data[29:33] = struct.pack('>I', zlib.crc32(data[12:29]))
    Path(path).write_bytes(data)


def test_an_image_past_the_limit_is_refused_from_its_header(demos):
    png_claiming('aerial.png', 20_000)
    assert image_size(Path('aerial.png')) == (20_000, 20_000)
    shutil.copytree(demos['seg'].root, 'data')
    png_claiming(huge := Path('data/images/train/0000.png'), 40_000)
    with pytest.raises(UserError, match='limit'):
        image_size(huge)
    assert '0000.png: it is over the limit' in demos['seg'].train_error('--data-root', 'data')


def test_an_annotation_file_past_the_limit_is_refused_unread(demos):
    shutil.copytree(demos['det'].root, 'data')
    with Path('data/train.json').open('r+b') as file:
        file.truncate(2**32 + 1)  # sparse, so it takes no room
    assert 'over the limit of 4 GiB' in demos['det'].train_error('--data-root', 'data')


def test_the_stock_check_of_the_loss_gives_way_to_the_guard(demos):
    hook = dict(type='CheckInvalidLossHook', interval=1)
    hooks = [dict(type='Sabotage', kind='gradient', steps=[1]), hook]
    Path('checks.py').write_text(f'_base_ = {str(demos["det"].config)!r}\ncustom_hooks = {hooks}')
    cli('train', 'checks.py', *demos['det'].args('run'), '--max-iters', 2, '--no-validate')
    assert 'Step 1 was skipped' in log_of('run')
