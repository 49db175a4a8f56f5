"""Real ranks over gloo, started by the scripts in tools/."""

import os
import re
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest
import torch

from tests.helpers import (
    ROOT,
    TASKS,
    cli,
    environment,
    last_checkpoint,
    log_of,
    read_metrics,
    shell,
    weights,
)

pytestmark = pytest.mark.slow
TRAIN, TEST = ROOT / 'tools/dist_train.sh', ROOT / 'tools/dist_test.sh'
SAVING = 'model.backbone.with_cp=True', 'model.backbone.frozen_stages=1'


@pytest.fixture(autouse=True)
def _cpu_ranks(monkeypatch):
    monkeypatch.setenv('CUDA_VISIBLE_DEVICES', '')


def with_cwd():
    return f'{Path.cwd()}:{ROOT}'


def heed_signals():
    """A test run in the background, or under nohup, would hand on signals that are ignored."""
    for number in signal.SIGINT, signal.SIGHUP:
        signal.signal(number, signal.SIG_DFL)


def start(*command, **env):
    options = dict(
        stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    )
    command = list(map(str, command))
    return subprocess.Popen(command, env=environment(**env), preexec_fn=heed_signals, **options)


def finish(*jobs):
    for job in jobs:
        output, _ = job.communicate(timeout=300)
        assert job.returncode == 0, output[-4000:]


def free_port():
    with socket.socket() as probe:
        probe.bind(('127.0.0.1', 0))
        return probe.getsockname()[1]


@pytest.mark.parametrize('task', TASKS)
def test_two_nodes_train_with_checkpointing_and_frozen_stages(demos, task):
    demo, port = demos[task], free_port()
    flags = *demo.args('my run'), '--max-iters', 3, '--cfg-options', *SAVING
    nodes = [
        start(TRAIN, demo.config, 1, *flags, NNODES=2, NODE_RANK=rank, PORT=port) for rank in (0, 1)
    ]
    finish(*nodes)
    assert '2 device(s)' in log_of('my run') and last_checkpoint('my run').exists()


@pytest.mark.parametrize('task', TASKS)
def test_two_ranks_train_while_another_job_scores_like_one_process(demos, trained, task):
    demo, out = demos[task], ('--out', 'ranks.json', '--out-item', 'metrics')
    finish(
        start(TRAIN, demo.config, 2, *demo.args('run'), '--max-iters', 2, '--no-validate'),
        start(TEST, demo.config, trained(task), 2, *demo.args('test'), *out),  # 9 images
    )
    assert last_checkpoint('run').exists()
    assert read_metrics('ranks.json') == demo.test(trained(task))


def steady(demo, *lines):
    """A config with no random layer or augmentation, and an optimizer that amplifies nothing."""
    Path('steady.py').write_text(
        '\n'.join(
            [
                f'_base_ = {str(demo.config)!r}',
                'model = dict(backbone=dict(drop_path_rate=0.0))',
                'pipeline = [t for t in _base_.train_dataloader.dataset.pipeline'
                " if t.type != 'RandomFlip']",
                'train_dataloader = dict(dataset=dict(pipeline=pipeline))',
                "optim_wrapper = dict(optimizer=dict(_delete_=True, type='SGD', lr=0.05))",
                'max_steps = 3',
                'param_scheduler = None',
                'val_cfg = val_dataloader = val_evaluator = None',
                *lines,
            ]
        )
    )
    return 'steady.py'


@pytest.mark.stack
def test_two_ranks_with_sync_bn_match_one_with_twice_the_batch(demos):
    no_dropout = "model['decode_head'] = model['auxiliary_head'] = dict(dropout_ratio=0)"
    seg, config = demos['seg'], steady(demos['seg'], no_dropout)
    shell(TRAIN, config, 2, *seg.args('two'))
    shell(TRAIN, config, 1, *seg.args('one'))
    results = [weights(last_checkpoint(run)) for run in ('two', 'one')]
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


COUNT_SYNCS = """
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

@HOOKS.register_module()
class CountSyncs(Hook):
    def before_train(self, runner):
        def hook(state, bucket):
            if bucket.is_last():
                runner.logger.info('gradients synchronised')
            return allreduce_hook(state, bucket)
        runner.model.register_comm_hook(None, hook)
"""


def test_uneven_shares_accumulate_to_the_same_step_and_synchronise_once(demos):
    cls, flags = demos['cls'], ('--total-batch', 11, '--batch-size', 2)
    Path('count_syncs.py').write_text(COUNT_SYNCS)
    config = steady(
        cls,
        "model['train_cfg'] = None",
        "custom_imports = dict(imports=['rdnet_mm.plugin', 'count_syncs'])",
        "custom_hooks = [dict(type='CountSyncs')]",
        'train_cfg = dict(_delete_=True, by_epoch=False, max_iters=3)',
        "train_dataloader['sampler'] = dict(type='InfiniteSampler')",
        'default_hooks = dict(checkpoint=dict(by_epoch=False))',
    )
    shell(TRAIN, config, 2, *cls.args('two'), *flags, PYTHONPATH=with_cwd())
    shell(TRAIN, config, 1, *cls.args('one'), *flags[:2], PYTHONPATH=with_cwd())
    assert '3 micro-batches (gradient accumulation)' in log_of('two')
    assert log_of('two').count('gradients synchronised') == 3
    results = [weights(last_checkpoint(run)) for run in ('two', 'one')]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-6)


DIE = """
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

@HOOKS.register_module()
class Die(Hook):
    def before_train_iter(self, runner, **_):
        if runner.rank == 1 and runner.iter == 1:
            raise RuntimeError('rank 1 broke')
"""


def test_one_ranks_death_ends_the_job_with_its_error(demos):
    Path('die.py').write_text(DIE)
    config = steady(
        demos['cls'],
        "custom_imports = dict(imports=['rdnet_mm.plugin', 'die'])",
        "custom_hooks = [dict(type='Die')]",
    )
    flags = demos['cls'].args('run')
    assert 'rank 1 broke' in shell(TRAIN, config, 2, *flags, check=False, PYTHONPATH=with_cwd())


LIST_THREADS = """
import atexit, os, pathlib, signal
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

def report(moment):
    names = [path.read_text() for path in pathlib.Path('/proc/self/task').glob('*/comm')]
    pathlib.Path(f'{moment}.{os.environ["RANK"]}').write_text(''.join(names))

atexit.register(report, 'exit')

@HOOKS.register_module()
class Watch(Hook):
    def before_run(self, runner):
        report('start')

    def before_train_iter(self, runner, **_):
        if 'STOP' in os.environ:
            signal.raise_signal(signal.SIGUSR1)
"""


@pytest.mark.parametrize('ending', ['trained', 'stopped', 'tested'])
def test_no_gloo_thread_is_left_to_abort_the_exit(demos, trained, ending):
    Path('list_threads.py').write_text(LIST_THREADS)
    seg = demos['seg']
    config = steady(
        seg,
        "custom_imports = dict(imports=['rdnet_mm.plugin', 'list_threads'])",
        "custom_hooks = [dict(type='Watch')]",
    )
    command = (TEST, config, trained('seg')) if ending == 'tested' else (TRAIN, config)
    stop = dict(STOP=1, check=False) if ending == 'stopped' else {}
    output = shell(*command, 1, *seg.args('run'), PYTHONPATH=with_cwd(), **stop)
    assert ('Stopped by SIGUSR1' in output) == bool(stop)
    assert 'gloo' in Path('start.0').read_text() and 'gloo' not in Path('exit.0').read_text()


SRUN = """#!/usr/bin/env bash
# Starts the tasks on this machine, with the variables that Slurm would give them.
printf '%s\\n' "$@" > srun.args
while [[ $1 == -* ]]; do [[ $1 == --ntasks=* ]] && tasks=${1#*=}; shift; done
for ((i = 0; i < tasks; i++)); do
  SLURM_PROCID=$i SLURM_LOCALID=$i SLURM_NTASKS=$tasks MASTER_ADDR=127.0.0.1 "$@" &
done
for ((i = 0; i < tasks; i++)); do wait -n || exit; done
"""


def test_the_slurm_scripts_train_and_test_an_lcfnet(demos, monkeypatch):
    Path('srun').write_text(SRUN)
    Path('srun').chmod(0o755)
    monkeypatch.setenv('PATH', str(Path.cwd()), prepend=':')
    config, data = ROOT / 'benchmarks/configs/lcfnet_cifar10.py', ('--data-root', demos['cls'].root)
    job = dict(GPUS=2, GPUS_PER_NODE=0, SRUN_ARGS='--time=5 --mem=1G')
    flags = *data, '--max-iters', 2, '--total-batch', 8
    shell(ROOT / 'tools/slurm_train.sh', 'part', 'my job', config, 'my run', *flags, **job)
    assert {'--job-name=my job', '--mem=1G'} <= set(Path('srun.args').read_text().splitlines())

    test = config, last_checkpoint('my run'), *data, '--out-item', 'metrics', '--out'
    shell(ROOT / 'tools/slurm_test.sh', 'part', 'job', *test, 'two.json', **job)
    cli('test', *test, 'one.json')
    assert 'subnets/strength' in read_metrics('one.json')
    assert read_metrics('two.json') == pytest.approx(read_metrics('one.json'), nan_ok=True)


def test_one_ranks_bad_step_is_skipped_by_both_and_one_rank_resumes(demos):
    seg = demos['seg']
    config = steady(
        seg,
        "custom_imports = dict(imports=['rdnet_mm.plugin', 'tests.engine.training.test_guard'])",
        "custom_hooks = [dict(type='Sabotage', kind='gradient', steps=[2], rank=1)]",
        'default_hooks = dict(checkpoint=dict(interval=1))',
    )
    shell(TRAIN, config, 2, *seg.args('run'), PYTHONPATH=ROOT)
    torch.testing.assert_close(weights('run/iter_2.pth'), weights('run/iter_1.pth'), rtol=0, atol=0)
    cli('train', config, *seg.args('run'), '--resume', 'run/iter_2.pth')
    assert 'Step 2 was skipped' in log_of('run') and 'devices was 2, and is 1' in log_of('run')


SLOWLY = """
import os, pathlib, time
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

@HOOKS.register_module()
class Slowly(Hook):
    def before_train_iter(self, runner, **_):
        if runner.iter == 1:
            pathlib.Path(f'draft.{runner.rank}').write_text(str(os.getpid()))
            os.rename(f'draft.{runner.rank}', f'pid.{runner.rank}')
        time.sleep(0.2)
"""


def long_run(demo):
    Path('slowly.py').write_text(SLOWLY)
    return steady(
        demo,
        "custom_imports = dict(imports=['rdnet_mm.plugin', 'slowly'])",
        "custom_hooks = [dict(type='Slowly')]",
        "train_dataloader['num_workers'] = 1",
        'max_steps = 300',
        'default_hooks = dict(checkpoint=dict(interval=1000))',
    )


def wait_for_ranks(job, count):
    """The ranks' process ids, once each has taken a step."""
    files = [Path(f'pid.{rank}') for rank in range(count)]
    while not all(map(Path.exists, files)):
        assert job.poll() is None, job.communicate()[0][-4000:]
        time.sleep(0.1)
    return [int(file.read_text()) for file in files]


def assert_saved_at_the_stop(output):
    step = re.search(r'Stopped by SIG\w+ after step (\d+)', output)[1]
    assert torch.load(last_checkpoint('run'), weights_only=True)['meta']['iter'] == int(step) < 300


@pytest.mark.parametrize(('name', 'ranks'), [('SIGUSR1', 2), ('SIGINT', 1), ('SIGKILL', 2)])
def test_a_signal_to_the_script_saves_the_run_and_ends_every_process(demos, name, ranks):
    cls, number = demos['cls'], getattr(signal, name)
    job = start(TRAIN, long_run(cls), ranks, *cls.args('run'), PYTHONPATH=with_cwd())
    wait_for_ranks(job, ranks)
    job.send_signal(number)
    output, _ = job.communicate(timeout=120)  # every rank and worker holds the pipe until it ends
    assert job.returncode == (-number if name == 'SIGKILL' else 128 + number)
    assert 'Traceback' not in output
    assert_saved_at_the_stop(output)


# A command that takes no time to start. It answers a signal as `train` does.
STAND_IN = """
import os, pathlib, signal, sys, time

def main():
    for name in 'SIGTERM', 'SIGINT', 'SIGUSR1', 'SIGHUP':
        if signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
            signal.signal(getattr(signal, name), stop)
    rank = os.environ['RANK']
    pathlib.Path(f'draft.{rank}').write_text(str(os.getpid()))
    os.rename(f'draft.{rank}', f'pid.{rank}')
    time.sleep(60)

def stop(number, frame):
    os.write(1, f'rank {os.environ["RANK"]} saw {number}\\n'.encode())
    sys.exit(128 + number)
"""


@pytest.fixture
def stand_in():
    Path('rdnet_mm').mkdir()
    Path('rdnet_mm/__init__.py').touch()
    Path('rdnet_mm/cli.py').write_text(STAND_IN)
    return lambda *before: start(*before, TRAIN, 'my.py', 2, PYTHONPATH=Path.cwd())


@pytest.mark.parametrize('name', ['SIGTERM', 'SIGINT', 'SIGUSR1', 'SIGHUP'])
def test_each_signal_reaches_each_rank_once(stand_in, name):
    job, number = stand_in(), getattr(signal, name)
    wait_for_ranks(job, 2)
    os.killpg(job.pid, number)  # as a terminal sends it
    output, _ = job.communicate(timeout=20)
    assert sorted(output.splitlines()) == [f'rank {rank} saw {number:d}' for rank in (0, 1)]
    assert job.returncode == 128 + number


def test_under_nohup_a_hang_up_stops_nothing(stand_in):
    job = stand_in('nohup')
    wait_for_ranks(job, 2)
    job.send_signal(signal.SIGHUP)
    job.send_signal(signal.SIGTERM)
    assert 'saw 1\n' not in job.communicate(timeout=20)[0] and job.returncode == 143


def test_a_killed_rank_is_named_and_ends_the_others(stand_in):
    job = stand_in()
    os.kill(wait_for_ranks(job, 2)[1], signal.SIGKILL)
    assert job.communicate(timeout=20)[0] == 'rank 0 saw 15\nRank 1 was ended by SIGKILL.\n'
    assert job.returncode == 137


def test_a_job_is_requeued_only_once_it_has_saved_at_the_warning(demos, monkeypatch):
    stand_ins = dict(
        sbatch='printf "%s\\n" "$@" > sbatch.args; SLURM_JOB_ID=7 bash -s',
        scontrol='echo "$@" > scontrol.args',
        srun='exit 138',  # the warning killed a run that had not begun
    )
    for name, body in stand_ins.items():
        Path(name).write_text(f'#!/usr/bin/env bash\n{body}\n')
        Path(name).chmod(0o755)
    monkeypatch.setenv('PATH', str(Path.cwd()), prepend=':')
    data = '--data-root', demos['cls'].root
    command = ROOT / 'tools/slurm_train.sh', 'part', 'job', long_run(demos['cls']), 'run', *data
    settings = dict(REQUEUE=1, GPUS=1, GPUS_PER_NODE=0, SBATCH_ARGS='--time=60')
    shell(*command, check=False, **settings)
    assert not Path('scontrol.args').exists()

    Path('srun').write_text(SRUN.replace('|| exit', '|| exit 143'))  # as --kill-on-bad-exit can
    job = start(*command, PYTHONPATH=with_cwd(), **settings)
    os.kill(*wait_for_ranks(job, 1), signal.SIGUSR1)
    assert_saved_at_the_stop(job.communicate(timeout=120)[0])
    assert Path('scontrol.args').read_text() == 'requeue 7\n' and not list(Path().glob('run/.req*'))
    assert {'--signal=USR1@300', '--time=60'} <= set(Path('sbatch.args').read_text().splitlines())
    assert '--resume' in Path('srun.args').read_text().splitlines()
