"""Stop between two steps when Slurm or the user asks, instead of in the middle of one."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data._utils import signal_handling

#: Slurm's warning is SIGUSR1, as tools/slurm_train.sh asks for it.
_NAMES = 'SIGTERM', 'SIGINT', 'SIGUSR1', 'SIGHUP'
SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


class Stopped(SystemExit):
    """The run has been saved. The exit status is the one that the signal would have left."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.number = number


class StopRequest:
    """A context in which a signal is only recorded, in `number`. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.number = 0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> 'StopRequest':
        if threading.current_thread() is threading.main_thread():
            for number in SIGNALS:
                # Under nohup, SIGHUP must stay ignored.
                if number.name != 'SIGHUP' or signal.getsignal(number) != signal.SIG_IGN:
                    self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, _frame: object) -> None:
        if number == self.number == signal.SIGINT:
            raise KeyboardInterrupt
        self.number = number


class Shielded:
    """A `worker_init_fn` after which a data worker obeys only its parent's signals.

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
    parent: Any = multiprocessing.parent_process()  # under a fork server, not the system's parent
    while signal.sigwaitinfo(SIGNALS).si_pid != parent.pid:
        pass
    os._exit(0)


@contextmanager
def deferring_worker_deaths() -> Iterator[None]:
    """torch raises an error the moment that a data worker dies, even in the middle of a step.

    Inside this block it does so only within `raising_worker_deaths`.
    """
    signal_handling._set_SIGCHLD_handler()  # torch does this once; later it would replace ours
    with _on_child_exit(signal.SIG_DFL):
        yield


@contextmanager
def raising_worker_deaths() -> Iterator[None]:
    """For waiting on workers: one that dies while it sends a batch would block us for ever."""
    with _on_child_exit(lambda *_: signal_handling._error_if_any_worker_fails()):
        signal_handling._error_if_any_worker_fails()
        yield


@contextmanager
def _on_child_exit(handler: Any) -> Iterator[None]:
    if os.name != 'posix' or threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGCHLD, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGCHLD, previous)
