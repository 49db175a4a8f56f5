"""Record the operators that run on the pretend GPU, each with its cost and its origin."""

import bisect
import gc
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch

from benchmarks.cost_model.operators import Call, Cost, cost_of
from tests.pretend_gpu.device import DEVICE, caller


@dataclass
class Op:
    name: str
    cost: Cost
    #: Why the host waits for it, if it does.
    sync: str | None = None
    #: The part of the model, and the 'file:line', that it came from.
    part: str = 'other'
    place: str = ''


class Trace:
    """Runs `work` once to fill its caches, then again to record it.

    Args:
        parts: For each name, the (object, method) whose operators are booked to it. So are their
            backward operators.

    Attributes:
        ops: Each `Op`, in order.
        peak: The most bytes that `work` held at once.
    """

    def __init__(self, work, parts):
        self.ops, self._part = [], 'other'
        # For each forward operator: autograd's next sequence number, and the `Op`.
        self._numbers, self._forward = [], []
        work()
        gc.collect()
        before = DEVICE.allocated
        DEVICE.reset_peak()
        with ExitStack() as stack:
            stack.enter_context(mock.patch.object(DEVICE, 'observers', [self._observe]))
            for name, (owner, method) in parts.items():
                booked = self._booked(name, getattr(owner, method))
                stack.enter_context(mock.patch.object(owner, method, booked))
            work()
        self.peak = DEVICE.peak - before

    def _booked(self, name, function):
        def run(*args, **kwargs):
            with mock.patch.object(self, '_part', name):
                return function(*args, **kwargs)

        return run

    def _observe(self, op, args, kwargs, result, sync):
        call = Call(op, args, kwargs, result)
        place = caller(hidden=[str(Path(__file__).parent)])
        record = Op(call.name, cost_of(call), sync, self._part, place)
        self.ops.append(record)
        if (node := torch._C._current_autograd_node()) is None:
            self._numbers.append(torch._C._autograd._get_sequence_nr())
            self._forward.append(record)
            return
        index = bisect.bisect_right(self._numbers, node._sequence_nr())
        origin = self._forward[min(index, len(self._forward) - 1)]
        in_python = isinstance(node, torch.autograd.function.BackwardCFunction)
        record.part = origin.part
        record.place = f'{place if in_python else origin.place} (backward)'
