"""mmengine keeps a run's scope, log, message hub and visualizer for the rest of the process.

It finds them by names that hold no more than the second, and every visualizer has the same name.
So a later run would write to an earlier run's log, and draw with another task's visualizer.
"""

import gc
import logging
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from mmengine.logging import MMLogger
from mmengine.utils import ManagerMixin

from rdnet_mm.errors import UserError

_running = threading.Lock()


@contextmanager
def own_run_state() -> Iterator[None]:
    """Give one run global state of its own, and then put back the process's."""
    # Threads would share that state, and the lock on a work folder, which belongs to the process.
    if not _running.acquire(blocking=False):
        raise UserError(
            'Another thread of this process is training. Wait for it, or use a second process.'
        )
    with ExitStack() as undo:
        undo.callback(_running.release)
        undo.callback(gc.collect)  # a runner is in a cycle, with its GPU memory and its workers
        undo.callback(_restore_managers, {kind: kind._instance_dict for kind in _managers()})
        for kind in _managers():
            kind._instance_dict = OrderedDict()
        logger, cudnn = logging.getLogger('rdnet_mm'), torch.backends.cudnn
        for owner, name in (
            *((logger, name) for name in ('handlers', 'propagate')),
            *((cudnn, name) for name in ('benchmark', 'deterministic')),
        ):
            undo.callback(setattr, owner, name, getattr(owner, name))
        undo.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        yield


def _restore_managers(earlier: dict[Any, Any]) -> None:
    for logger in MMLogger._instance_dict.values():
        for handler in logger.handlers:
            handler.close()
    for kind in _managers():  # the run may have imported more of them
        kind._instance_dict = earlier.get(kind, OrderedDict())


def _managers(kind: Any = ManagerMixin) -> set[Any]:
    return {kind}.union(*map(_managers, kind.__subclasses__()))
