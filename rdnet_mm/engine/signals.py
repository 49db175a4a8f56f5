"""Stop between two steps when the scheduler or the user asks, instead of in the middle of one."""

import os
import signal
import threading
from collections.abc import Callable
from typing import Any

#: Slurm's warning is SIGUSR1, as tools/slurm_train.sh asks for it.
SIGNALS = [getattr(signal, n) for n in ('SIGTERM', 'SIGINT', 'SIGUSR1') if hasattr(signal, n)]


class Stopped(SystemExit):
    """The run has been saved. The exit status is the one that the signal would have left."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)


class StopRequest:
    """While entered, notes a signal in `number`. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.number = 0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> 'StopRequest':
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, _frame: object) -> None:
        if number == self.number == signal.SIGINT:
            raise KeyboardInterrupt
        self.number = number


class Shielded:
    """A `worker_init_fn` after which a data worker heeds only its parent's signals.

    Slurm and Ctrl-C signal every process, and a worker's death would end the step with an error.
    """

    def __init__(self, inner: Callable[[int], None] | None) -> None:
        self.inner = inner

    def __call__(self, worker: int) -> None:
        if hasattr(signal, 'sigwaitinfo'):  # Linux
            signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
            threading.Thread(target=_exit_when_parent_asks, daemon=True).start()
        else:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        if self.inner:
            self.inner(worker)


def _exit_when_parent_asks() -> None:
    while signal.sigwaitinfo(SIGNALS).si_pid != os.getppid():
        pass
    os._exit(0)
