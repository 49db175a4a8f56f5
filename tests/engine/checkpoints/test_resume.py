"""Stops, resumes and the work folder, through the commands."""

import os
import resource
import signal
import sys
from pathlib import Path

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from rdnet_mm.cfg.overrides import set_data_root
from rdnet_mm.cli.common import load_config
from rdnet_mm.engine.checkpoints import save
from rdnet_mm.engine.checkpoints.save import stream
from rdnet_mm.engine.checkpoints.work_dir import exclusive
from tests.helpers import ROOT, TASKS, cli, last_checkpoint, log_of, shell, weights

pytestmark = pytest.mark.stack
SHORT = '--total-batch', 4, '--max-iters', 7, '--no-validate'
BIT_FOR_BIT = dict(rtol=0, atol=0)


@HOOKS.register_module(force=True)
class SignalAt(Hook):
    def __init__(self, step, number=signal.SIGTERM):
        self.step, self.number = step, number

    def before_train_iter(self, runner, **_):
        if runner.iter + 1 == self.step:
            os.kill(os.getpid(), self.number)


def stop_at(demo, step, *flags, number=signal.SIGTERM, work_dir='run'):
    config = Path('stops.py')
    hook = dict(type='SignalAt', step=step, number=int(number))
    config.write_text(f'_base_ = {str(demo.config)!r}\ncustom_hooks = [{hook}]')
    with pytest.raises(SystemExit) as stop:
        cli('train', config, *demo.args(work_dir), *flags)
    assert stop.value.code == 128 + number
    assert last_checkpoint(work_dir).name == f'interim_{step}.pth'
    return last_checkpoint(work_dir)


def state(checkpoint):
    return torch.load(checkpoint, weights_only=True)


@pytest.mark.skipif(torch.cuda.is_available(), reason='only a CPU is exact')
@pytest.mark.parametrize(
    ('task', 'number'),
    list(zip(TASKS, [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1], strict=True)),
)
def test_a_stopped_and_resumed_run_equals_an_unbroken_one(demos, task, number):
    demo, workers = demos[task], ('--cfg-options', 'train_dataloader.num_workers=2')
    unbroken = weights(demo.train('unbroken', *SHORT))
    stop_at(demo, 3, *SHORT, number=number)  # the last step of an epoch
    stop_at(demo, 5, *SHORT, '--resume', *workers, number=number)
    resumed = demo.train('run', *SHORT, '--resume', '--cfg-options', 'randomness.seed=None')
    torch.testing.assert_close(weights(resumed), unbroken, **BIT_FOR_BIT)
    assert 'not exact' not in log_of('run') and not list(Path('run').glob('interim*'))


def test_a_hang_up_saves_the_run_unless_it_is_under_nohup(demos):
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        stop_at(demos['cls'], 2, *SHORT, number=signal.SIGHUP)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        cli('train', 'stops.py', *demos['cls'].args('nohup'), *SHORT, '--max-iters', 3)
    finally:
        signal.signal(signal.SIGHUP, previous)
    assert state(last_checkpoint('nohup'))['meta']['iter'] == 3


def test_a_resume_reads_no_past_image(demos, monkeypatch):
    stop_at(demos['seg'], 5, *SHORT)
    packed = []
    pack = 'mmseg.datasets.transforms.PackSegInputs.__call__'
    monkeypatch.setattr(pack, lambda self, results: packed.append(1) or self.transform(results))
    demos['seg'].train('run', *SHORT, '--resume')
    assert len(packed) == 2 * 4


@pytest.mark.parametrize('task', ['seg', 'cls'])
@pytest.mark.parametrize(
    'edit', [('--cfg-options', 'optim_wrapper.optimizer.lr=0.5'), ('--max-iters', 12)]
)
def test_an_edited_rate_or_schedule_is_honoured(demos, task, edit):
    def rates(checkpoint):
        return [group['lr'] for group in state(checkpoint)['optimizer']['param_groups']]

    expected = rates(stop_at(demos[task], 5, *SHORT, *edit, work_dir='edited_from_the_start'))
    stop_at(demos[task], 4, *SHORT)
    assert rates(stop_at(demos[task], 5, *SHORT, *edit, '--resume')) == pytest.approx(expected)
    assert 'Learning rates now follow it' in log_of('run')


def test_what_cannot_be_honoured_is_refused_and_what_is_inexact_is_said(demos):
    cls = demos['cls']
    checkpoint = stop_at(cls, 4, *SHORT)
    resume = *SHORT, '--resume', checkpoint
    for edit, reason in [
        (('--cfg-options', 'optim_wrapper.optimizer.type=SGD'), 'trained with AdamW'),
        (('--cfg-options', 'optim_wrapper.paramwise_cfg.decay_rate=0.5'), 'parameter groups'),
        (('--max-iters', 2), 'ends at 2'),
    ]:
        assert reason in cls.train_error(*resume, *edit)
    cls.train('run', *resume, '--total-batch', 6)
    assert 'total_batch was 4, and is 6' in log_of('run')


def test_a_pipeline_with_a_memory_says_that_it_is_inexact(demos):
    det = demos['det']
    det.train('run', *SHORT, '--max-iters', 1)
    Path('mosaic.py').write_text(
        f'_base_ = {str(det.config)!r}\nsteps = _base_.train_dataloader.dataset.pipeline\n'
        "steps.insert(3, dict(type='CachedMosaic', img_scale=(48, 48)))\n"
        'train_dataloader = dict(dataset=dict(pipeline=steps))'
    )
    cli('train', 'mosaic.py', *det.args('run'), *SHORT, '--max-iters', 2, '--resume')
    assert 'not exact: CachedMosaic' in log_of('run')


@pytest.mark.parametrize('damage', ['cut short', 'one bit'])
def test_a_damaged_checkpoint_is_named_and_the_one_before_it_used(demos, damage):
    cls = demos['cls']
    expected = weights(cls.train('run', *SHORT))
    data = bytearray(Path('run/epoch_3.pth').read_bytes())
    data[len(data) // 2] ^= 1
    data = data[:5000] if damage == 'cut short' else data
    Path('run/epoch_3.pth').write_bytes(data)
    assert 'epoch_3.pth' in cls.train_error(*SHORT, '--resume', 'run/epoch_3.pth')
    torch.testing.assert_close(
        weights(cls.train('run', *SHORT, '--resume')), expected, **BIT_FOR_BIT
    )
    assert 'epoch_3.pth is damaged' in log_of('run')

    for path in Path('run').glob('*.pth'):
        path.write_bytes(b'')
    assert 'None of the checkpoints' in cls.train_error(*SHORT, '--resume')


def test_a_bare_resume_starts_afresh_and_a_second_run_keeps_the_firsts_checkpoints(demos):
    first = demos['cls'].train('run', *SHORT, '--resume').read_bytes()
    assert 'starts afresh' in log_of('run')
    demos['cls'].train('run', *SHORT, '--max-iters', 2)
    assert [path.name for path in Path('run').glob('*.pth')] == ['epoch_1.pth']
    assert next(Path('run').glob('before_*/epoch_3.pth')).read_bytes() == first


def test_a_live_runs_folder_is_refused(demos):
    Path('run').mkdir()
    command = (
        sys.executable,
        ROOT / 'tools/train.py',
        demos['cls'].config,
        *demos['cls'].args('run'),
    )
    with exclusive(Path('run'), None):
        assert f'in use by a live run (process {os.getpid()}' in shell(*command, check=False)
    assert not list(Path('run').glob('*.py'))


def test_a_full_disk_leaves_the_last_good_checkpoints(demos, monkeypatch):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_up(checkpoint, path):
        if 'epoch_2' in path.name:  # the system refuses a write in the middle of the file
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        try:
            stream(checkpoint, path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    monkeypatch.setattr(save, 'stream', fill_up)
    keep_one = '--cfg-options', 'default_hooks.checkpoint.max_keep_ckpts=1'
    assert 'File too large. Earlier checkpoints are intact' in demos['cls'].train_error(
        *SHORT, *keep_one
    )
    assert [path.name for path in Path('run').glob('*.pth*')] == ['epoch_1.pth']
    assert state(last_checkpoint('run'))['meta']['iter'] == 3
    monkeypatch.setattr(save, 'stream', stream)
    demos['cls'].train('run', *SHORT, *keep_one, '--resume')
    assert [path.name for path in Path('run').glob('*.pth*')] == ['epoch_3.pth']


def test_resuming_elsewhere_leaves_the_first_folders_best_alone(demos):
    best = 'default_hooks.checkpoint.save_best=loss', 'optim_wrapper.optimizer.lr=1e-4'
    flags = '--total-batch', 12, '--cfg-options', *best
    first = demos['cls'].train('first', *flags, '--max-iters', 1)
    demos['cls'].train('second', *flags, '--max-iters', 8, '--resume', first)
    assert [len(list(Path(run).glob('best_*'))) for run in ('first', 'second')] == [1, 1]


def test_a_stock_runners_checkpoint_resumes(demos):
    cfg = load_config(str(demos['cls'].config), ['train_cfg.max_epochs=1', 'param_scheduler=None'])
    cfg.work_dir = 'run'
    set_data_root(cfg, str(demos['cls'].root))
    Runner.from_cfg(cfg).train()
    assert state(demos['cls'].train('run', '--max-iters', 3, '--resume'))['meta']['iter'] == 3
    assert 'after step 1 of 3' in log_of('run')


FIXTURE = ROOT / 'tests/fixtures/format_1'


def test_a_checkpoint_in_format_1_opens_and_resumes(demos):
    """The fixture is never regenerated: a later format adds its own beside it."""
    meta = state(FIXTURE / 'checkpoint.pth')['meta']
    assert (meta['format_version'], meta['dataset_meta']['classes'][0]) == (1, 'disc')
    assert 'RDNet' in meta['cfg'] and meta['rdnet_mm_version'] == '0.1.0'
    arguments = FIXTURE / 'config.py', *demos['cls'].args('run')
    cli('test', arguments[0], FIXTURE / 'checkpoint.pth', *arguments[1:])
    cli('train', *arguments, '--resume', FIXTURE / 'checkpoint.pth')
    assert 'after step 2 of 4' in log_of('run') and 'rates now follow' not in log_of('run')
    assert state(last_checkpoint('run'))['optimizer']['state'][0]['step'] == 4


def test_a_newer_format_is_refused(demos, trained):
    checkpoint = state(trained('cls'))
    checkpoint['meta']['format_version'] = 99
    torch.save(checkpoint, 'new.pth')
    assert 'Upgrade rdnet-mm' in demos['cls'].train_error('--resume', 'new.pth')


@pytest.mark.slow
@pytest.mark.parametrize(('task', 'ranks'), [('cls', 1), ('det', 1), ('seg', 2)])
def test_killed_at_random_moments(task, ranks):
    flags = '--task', task, '--ranks', ranks, '--kills', 5
    assert 'same weights' in shell(sys.executable, ROOT / 'benchmarks/faults.py', *flags)


def test_progress_survives_a_resume_that_shortens_the_epoch(demos):
    cls = demos['cls']
    cls.train('run', '--total-batch', 2, '--max-iters', 12, '--no-validate')  # two epochs
    larger = '--total-batch', 12, '--max-iters', 6, '--no-validate', '--resume'
    stop_at(cls, 4, *larger)
    cls.train('run', *larger)
    assert 'interim_4.pth after step 4' in log_of('run') and not list(Path('run').glob('before*'))


def test_load_from_starts_a_run_but_never_restarts_it(demos, trained):
    options = f'load_from={trained("cls")}', 'default_hooks.checkpoint.out_dir=elsewhere'
    for step in 2, 4:
        stop_at(demos['cls'], step, *SHORT, '--resume', '--cfg-options', *options)
    log = log_of('run')
    assert log.count(f'model from {trained("cls")}') == 1 and 'after step 2 of 7' in log


def test_a_run_does_not_displace_the_weights_that_it_starts_from(demos):
    first = demos['cls'].train('run', *SHORT)
    assert 'another `--work-dir`' in demos['cls'].train_error('--cfg-options', f'load_from={first}')
    assert first.exists()


def test_a_schedule_that_holds_a_function_resumes(demos):
    settings = '_delete_=True', 'type=OneCycleLR', 'eta_max=0.01', 'by_epoch=False'
    flags = *SHORT, '--cfg-options', *(f'param_scheduler.{item}' for item in settings)
    unbroken = state(demos['cls'].train('unbroken', *flags))
    stop_at(demos['cls'], 4, *flags)
    resumed = state(demos['cls'].train('run', '--resume', *flags))
    assert resumed['optimizer']['param_groups'] == unbroken['optimizer']['param_groups']


def test_without_the_optimizer_in_checkpoints_interims_resume_and_are_pruned(demos):
    options = 'save_optimizer=False', 'interim_minutes=0'
    flags = *SHORT, '--cfg-options', *(f'default_hooks.checkpoint.{option}' for option in options)
    stop_at(demos['cls'], 4, *flags)
    demos['cls'].train('run', '--resume', *flags)
    assert [path.name for path in Path('run').glob('interim*')] == ['interim_7.pth']
