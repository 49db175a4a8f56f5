"""Kill real training at seeded moments, resume it each time, and compare with an unbroken run.

Half of the kills wait for a checkpoint to be half written. Exits non-zero unless the final weights
are equal bit for bit. Each run is a fork of this process, which saves importing torch again.
"""

import argparse
import multiprocessing
import os
import random
import signal
import socket
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import torch

from rdnet_mm.cli import main as rdnet_mm
from rdnet_mm.cli.common import load_plugin
from rdnet_mm.data.shapes import write_dataset
from rdnet_mm.weights.zoo import CONFIG_DIR

OPTIONS = (
    'train_dataloader.num_workers=2',
    'train_cfg.val_interval=1000',
    'model.backbone.drop_path_rate=0.3',
    'default_hooks.checkpoint.interim_minutes=0',  # after every step
    'default_hooks.checkpoint.max_keep_ckpts=2',
)


def run_rank(arguments, rank, ranks, port, log):
    os.setsid()  # so that a kill takes the data workers too, as a scheduler's does
    for stream in 1, 2:
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), stream)
    torch.set_num_threads(1)
    if ranks > 1:
        place = dict(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=ranks, MASTER_PORT=port)
        os.environ.update({k: str(v) for k, v in place.items()}, MASTER_ADDR='127.0.0.1')
        arguments = [*arguments, '--launcher', 'pytorch']
    rdnet_mm(list(map(str, arguments)))


def start(arguments, ranks, work_dir):
    with socket.socket() as probe:
        probe.bind(('127.0.0.1', 0))
        port = probe.getsockname()[1]
    arguments, log = [*arguments, '--work-dir', work_dir, '--resume'], f'{work_dir}.log'
    context = multiprocessing.get_context('fork')
    job = [
        context.Process(target=run_rank, args=(arguments, r, ranks, port, log))
        for r in range(ranks)
    ]
    for process in job:
        process.start()
    return job


def finish(job, work_dir, allowed=(0,)):
    for process in job:
        process.join(600)
        if process.exitcode not in allowed:
            sys.exit(f'{Path(f"{work_dir}.log").read_text()[-3000:]}\nExit: {process.exitcode}')


def wait_for(condition, job, work_dir):
    while not condition():
        if not all(process.is_alive() for process in job):
            finish(job, work_dir, allowed=())
        time.sleep(0.0002)


def interrupt(job, work_dir, rng):
    """Let the job save something new, then end it. Returns the kind of moment."""
    before = set(work_dir.glob('*.pth'))
    wait_for(lambda: set(work_dir.glob('*.pth')) - before, job, work_dir)
    number, roll = signal.SIGKILL, rng.random()
    if roll < 0.5:
        wait_for(lambda: any(work_dir.glob('.*.pth.partial')), job, work_dir)
    else:
        time.sleep(rng.uniform(0, 0.15))
        number = signal.SIGKILL if roll < 0.85 else signal.SIGTERM
    for process in job:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, number)
    # A killed rank's peer may see the broken connection first.
    finish(job, work_dir, (128 + number,) if number == signal.SIGTERM else (-number, 1))
    return 'during a save' if any(work_dir.glob('.*.pth.partial')) else number.name


def final_weights(work_dir):
    return torch.load((work_dir / 'last_checkpoint').read_text(), weights_only=True)['state_dict']


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--task', choices=['seg', 'det', 'cls'], default='cls')
    parser.add_argument('--kills', type=int, default=50)
    parser.add_argument('--ranks', type=int, default=1)
    parser.add_argument('--seed', type=int, default=0)
    args = parser.parse_args()
    os.environ['CUDA_VISIBLE_DEVICES'] = ''  # only a CPU is exact
    load_plugin()
    rng = random.Random(args.seed)
    with tempfile.TemporaryDirectory() as temporary:
        data, unbroken, broken = (Path(temporary, name) for name in ('data', 'unbroken', 'broken'))
        write_dataset(args.task, data, train=22, val=12)
        steps = 4 * args.kills + 8
        arguments = ['train', CONFIG_DIR / f'demo/{args.task}.py', '--data-root', data]
        arguments += ['--total-batch', 4, '--max-iters', steps, '--cfg-options', *OPTIONS]
        finish(start(arguments, args.ranks, unbroken), unbroken)
        moments = Counter(
            interrupt(start(arguments, args.ranks, broken), broken, rng) for _ in range(args.kills)
        )
        finish(start(arguments, args.ranks, broken), broken)
        torch.testing.assert_close(final_weights(broken), final_weights(unbroken), rtol=0, atol=0)
    print(
        f'{args.task}, {args.ranks} rank(s), {steps} steps, stopped {dict(moments)}: same weights'
    )


if __name__ == '__main__':
    main()
