"""Real ranks over gloo, started by the scripts in tools/."""

import socket
import subprocess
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


def start(*command, **env):
    options = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return subprocess.Popen(list(map(str, command)), env=environment(**env), **options)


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
    shell(TRAIN, config, 2, *cls.args('two'), *flags, PYTHONPATH=Path.cwd())
    shell(TRAIN, config, 1, *cls.args('one'), *flags[:2], PYTHONPATH=Path.cwd())
    assert '3 passes of gradient accumulation' in log_of('two')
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
    assert 'rank 1 broke' in shell(TRAIN, config, 2, *flags, check=False, PYTHONPATH=Path.cwd())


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
    output = shell(*command, 1, *seg.args('run'), PYTHONPATH=Path.cwd(), **stop)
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
        "custom_imports = dict(imports=['rdnet_mm.plugin', 'tests.engine.test_guard'])",
        "custom_hooks = [dict(type='Sabotage', kind='gradient', steps=[2], rank=1)]",
        'default_hooks = dict(checkpoint=dict(interval=1))',
    )
    shell(TRAIN, config, 2, *seg.args('run'), PYTHONPATH=ROOT)
    torch.testing.assert_close(weights('run/iter_2.pth'), weights('run/iter_1.pth'), rtol=0, atol=0)
    cli('train', config, *seg.args('run'), '--resume', 'run/iter_2.pth')
    assert 'Step 2 was skipped' in log_of('run') and 'devices was 2, and is 1' in log_of('run')


def test_a_requeueing_job_resumes_and_requeues_only_after_the_warning(monkeypatch):
    for name, body in dict(
        sbatch='printf "%s\\n" "$@" > sbatch.args; SLURM_JOB_ID=7 bash -s',
        srun='printf "%s\\n" "$@" > srun.args; exit $STATUS',
        scontrol='echo "$@" > scontrol.args',
    ).items():
        Path(name).write_text(f'#!/usr/bin/env bash\n{body}\n')
        Path(name).chmod(0o755)
    monkeypatch.setenv('PATH', str(Path.cwd()), prepend=':')
    command = ROOT / 'tools/slurm_train.sh', 'part', 'job', 'my config.py', 'my run'
    for status in 0, 1, 138:
        shell(*command, check=not status, REQUEUE=1, STATUS=status, SBATCH_ARGS='--time=60')
        assert Path('scontrol.args').exists() == (status == 138)
    assert Path('scontrol.args').read_text() == 'requeue 7\n'
    assert {'--signal=USR1@300', '--time=60'} <= set(Path('sbatch.args').read_text().splitlines())
    assert {'my config.py', '--resume'} <= set(Path('srun.args').read_text().splitlines())
