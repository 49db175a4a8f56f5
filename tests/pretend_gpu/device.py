"""The state of the pretend GPU: its model, its memory, and the host's waits for it."""

import sys
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch

_HIDDEN = (str(Path(torch.__file__).parent) + '/', str(Path(__file__).parent) + '/')


@dataclass
class Device:
    installed: bool = False
    #: Below (8, 0), mixed precision means float16.
    capability: tuple[int, int] = (9, 0)
    #: Allocating more bytes than this raises `torch.cuda.OutOfMemoryError`.
    capacity: int = 80 * 2**30
    #: Hold fused Adam to the rule of torch 2.1 to 2.4: equal strides, in axes of size 1 too.
    old_fused_rule: bool = False

    #: Runs an operator on the inner tensors.
    compute: Callable | None = None
    allocated: int = 0
    peak: int = 0
    #: How often the host has waited, by (reason, 'file:line').
    syncs: Counter = field(default_factory=Counter)
    #: Each is called with (op, args, kwargs, result, reason for a sync), on the inner tensors.
    observers: list = field(default_factory=list)
    _storages: set = field(default_factory=set)
    _downloads: list = field(default_factory=list)

    def allocate(self, tensor):
        """Count the storage of `tensor` for as long as it lives."""
        storage = tensor.untyped_storage()
        key, size = storage._cdata, storage.nbytes()
        if key in self._storages:
            return
        if self.allocated + size > self.capacity:
            raise torch.cuda.OutOfMemoryError(
                f'CUDA out of memory. Tried to allocate {size} bytes, with {self.allocated} of '
                f'{self.capacity} in use.'
            )
        self._storages.add(key)
        self.allocated += size
        self.peak = max(self.peak, self.allocated)
        weakref.finalize(storage, self._free, key, size).atexit = False

    def _free(self, key, size):
        self._storages.remove(key)
        self.allocated -= size

    def reset_peak(self):
        self.peak = self.allocated

    def start_download(self, tensor):
        """A non-blocking copy to the host holds garbage until the host has waited for it."""
        self._downloads.append((tensor, tensor.clone()))
        tensor.fill_(torch.nan if tensor.is_floating_point() else 111)

    def finish_downloads(self):
        for tensor, values in self._downloads:
            with torch.inference_mode(tensor.is_inference()):
                tensor.data.copy_(values)
        self._downloads.clear()

    def wait(self, reason):
        self.syncs[reason, caller()] += 1
        self.finish_downloads()

    @contextmanager
    def counting_syncs(self):
        """Gives a `Counter` like `syncs`, which holds those of the block once it has ended."""
        before, during = self.syncs.copy(), Counter()
        yield during
        during.update(self.syncs - before)


def caller(hidden=()):
    """'file:line' of the innermost frame outside torch, this package and the `hidden` paths."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith((*_HIDDEN, *hidden)):
        frame = frame.f_back
    return f'{"/".join(frame.f_code.co_filename.split("/")[-3:])}:{frame.f_lineno}'


DEVICE = Device()
