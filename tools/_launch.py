"""Start this node's ranks and wait for them. Usage: _launch.py RANKS COMMAND [ARGUMENT...]

torchrun does not pass on SIGUSR1, kills ranks that take over 30 seconds to save, and turns their
exit status into a traceback. This passes each signal on, and exits with the ranks' status.
"""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

#: How long the other ranks get to end, once one has failed.
GRACE_SECONDS = 30


def shared_environment(ranks: int, nodes: int) -> dict[str, str]:
    port = os.environ.get('PORT') or ('29500' if nodes > 1 else free_port())
    defaults = {'OMP_NUM_THREADS': '1'} if ranks > 1 else {}
    return {
        **defaults,
        'TORCH_NCCL_ASYNC_ERROR_HANDLING': '1',
        **os.environ,
        'MASTER_ADDR': (nodes > 1 and os.environ.get('MASTER_ADDR')) or '127.0.0.1',
        'MASTER_PORT': port,
        'WORLD_SIZE': str(nodes * ranks),
        'LOCAL_WORLD_SIZE': str(ranks),
        'RDNET_MM_LAUNCHER': str(os.getpid()),
    }


def free_port() -> str:
    with socket.socket() as probe:
        probe.bind(('127.0.0.1', 0))
        return str(probe.getsockname()[1])


def launch(count: int, arguments: list[str]) -> int:
    nodes = int(os.environ.get('NNODES') or 1)
    first = int(os.environ.get('NODE_RANK') or 0) * count if nodes > 1 else 0
    shared = shared_environment(count, nodes)
    command = [sys.executable, '-u', str(Path(__file__).with_name('_rank.py')), *arguments]
    # In sessions of their own, the ranks get Ctrl-C only once: from this script.
    ranks = [
        subprocess.Popen(
            [*command, '--launcher', 'pytorch'],
            env={**shared, 'RANK': str(first + local), 'LOCAL_RANK': str(local)},
            start_new_session=True,
        )
        for local in range(count)
    ]

    def pass_on(number: int, _frame: object = None) -> None:
        for rank in ranks:
            rank.send_signal(number)

    for number in signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGQUIT:
        signal.signal(number, pass_on)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        signal.signal(signal.SIGHUP, pass_on)

    while not any(statuses := [rank.poll() for rank in ranks]):
        if None not in statuses:
            return 0
        time.sleep(0.1)
    local, status = next((i, status) for i, status in enumerate(statuses) if status)
    if status <= 128:  # otherwise the ranks have stopped together, and are on their way out
        pass_on(signal.SIGTERM)
    end(ranks)
    if status < 0:
        print(f'Rank {first + local} was ended by {signal.Signals(-status).name}.', file=sys.stderr)
    return 128 - status if status < 0 else status


def end(ranks: list[subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + GRACE_SECONDS
    for rank in ranks:
        with suppress(subprocess.TimeoutExpired):
            rank.wait(deadline - time.monotonic())
        with suppress(OSError):  # unless it hangs or has left data workers, its group is gone
            os.killpg(rank.pid, signal.SIGKILL)


if __name__ == '__main__':
    sys.exit(launch(int(sys.argv[1]), sys.argv[2:]))
