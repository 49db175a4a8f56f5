"""One rank, as the launch scripts start it. Usage: _rank.py COMMAND [ARGUMENT...]"""

import os
import signal
import threading
import time
from pathlib import Path

from _launch import GRACE_SECONDS

from rdnet_mm.cli import main


def end_after(launcher: int) -> None:
    """A launcher that is killed cannot tell its ranks, so each one watches for that."""
    while os.getppid() == launcher:
        time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE_SECONDS)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == '__main__':
    if launcher := os.environ.pop('RDNET_MM_LAUNCHER', None):
        threading.Thread(target=end_after, args=[int(launcher)], daemon=True).start()
    try:
        main()
    except SystemExit as stop:
        # Only a run that has saved exits with this status. The signal itself would raise nothing.
        mark = os.environ.get('RDNET_MM_REQUEUE_MARK')
        if mark and stop.code == 128 + signal.SIGUSR1:
            Path(mark).touch()
        raise
