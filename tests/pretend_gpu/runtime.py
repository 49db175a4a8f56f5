"""Install the pretend GPU in this process, in place of the driver behind `torch.cuda`."""

import atexit
import ctypes
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.pretend_gpu import kernels
from tests.pretend_gpu.device import DEVICE
from tests.pretend_gpu.tensor import Factories, GpuTensor

#: The releases whose `AcceleratorHooksInterface.h` has been checked against `_claim_context`.
TORCH_RELEASES = ('2.14',)


def misfit():
    """Why the pretend GPU cannot run here, or None if it can."""
    if sys.platform != 'linux':
        return f'the pretend GPU needs Linux, not {sys.platform}'
    if torch.version.cuda is None:
        return f'the pretend GPU needs a CUDA build of torch, not {torch.__version__}'
    if '.'.join(torch.__version__.split('.')[:2]) not in TORCH_RELEASES:
        return f'the pretend GPU fits torch {" or ".join(TORCH_RELEASES)}, not {torch.__version__}'
    return None


def install(compute=kernels.compute):
    """Call this before importing mmengine, which looks for a device once. It cannot be undone."""
    if reason := misfit():
        raise RuntimeError(reason)
    os.environ['CUDA_VISIBLE_DEVICES'] = ''  # a real GPU stays out of it
    os.environ.setdefault('TRITON_INTERPRET', '1')
    os.environ.setdefault('RDNET_MM_FAST', 'always')  # the interpreter would lose every timing
    import torch._dynamo  # it lists the real functions of `torch.cuda` as it loads
    from torch.optim import optimizer
    from torch.utils import _foreach_utils

    torch._C._ensureCUDADeviceGuardSet()
    _claim_context()
    vars(torch.cuda).update(_cuda_api())
    # A data loader pins on a thread of its own, which a dispatch mode does not reach.
    torch.Tensor.pin_memory = lambda self, *args, **options: self.clone()
    torch._C._set_only_lift_cpu_tensors(True)  # so that `torch.tensor(x, device=...)` is seen
    torch.__future__.set_swap_module_params_on_conversion(True)  # `.data =` cannot change a class
    torch.autograd.set_multithreading_enabled(False)
    torch.backends.cudnn.enabled = False  # BatchNorm would call it by name
    for module in optimizer, _foreach_utils:
        module._foreach_supported_types.append(GpuTensor)
    atexit.register(Factories().__enter__().__exit__, None, None, None)
    DEVICE.installed, DEVICE.compute = True, compute


class Event:
    """Work is done as soon as it is queued, so an event has always been reached."""

    def __init__(self, *args, **options):
        self.time = None

    def record(self, stream=None):
        self.time = time.perf_counter()

    def query(self):
        DEVICE.finish_downloads()
        return True

    def synchronize(self):
        DEVICE.wait('event')

    def elapsed_time(self, end):
        return 1e3 * (end.time - self.time)


def _cuda_api():
    def properties():
        major, minor = DEVICE.capability
        return SimpleNamespace(
            name='pretend GPU',
            major=major,
            minor=minor,
            total_memory=DEVICE.capacity,
            multi_processor_count=132,
        )

    def nothing():
        pass

    answers = {
        '_exchange_device': lambda: 0,
        '_lazy_init': nothing,
        '_maybe_exchange_device': lambda: 0,
        '_sleep': nothing,
        'current_device': lambda: 0,
        'device_count': lambda: 1,
        'empty_cache': nothing,
        'get_device_capability': lambda: DEVICE.capability,
        'get_device_name': lambda: properties().name,
        'get_device_properties': properties,
        'is_available': lambda: True,
        'is_bf16_supported': lambda: True,
        'is_current_stream_capturing': lambda: False,
        'is_initialized': lambda: True,
        'set_device': nothing,
        'synchronize': lambda: DEVICE.wait('synchronize'),
        # Nothing is cached, so what is reserved is what is allocated.
        'max_memory_allocated': lambda: DEVICE.peak,
        'max_memory_reserved': lambda: DEVICE.peak,
        'mem_get_info': lambda: (DEVICE.capacity - DEVICE.allocated, DEVICE.capacity),
        'memory_allocated': lambda: DEVICE.allocated,
        'memory_reserved': lambda: DEVICE.allocated,
        'reset_peak_memory_stats': DEVICE.reset_peak,
        # The CPU's generator serves both, so a seeded run draws the same numbers on either.
        'get_rng_state': lambda: torch.empty(0),
        'manual_seed': nothing,
        'manual_seed_all': nothing,
        'set_rng_state': nothing,
    }
    return {name: _ignoring_arguments(answer) for name, answer in answers.items()} | {
        'Event': Event
    }


def _ignoring_arguments(function):
    return lambda *args, **options: function()


def _claim_context():
    """Answer `CUDAHooks::hasPrimaryContext`, which backward calls and which needs a driver.

    This is what ties the pretend GPU to `TORCH_RELEASES`: that function must be the fifth virtual
    one of `AcceleratorHooksInterface`. The hooks get a copy of their table with that entry changed.
    """
    library = ctypes.CDLL(str(Path(torch.__file__).parent / 'lib/libtorch_cpu.so'))
    get_hooks = library._ZN2at6detail12getCUDAHooksEv
    get_hooks.restype = ctypes.POINTER(ctypes.c_void_p)
    hooks, table = get_hooks(), (ctypes.c_void_p * 130)()
    header_words, slot = 2, 4
    header_bytes = header_words * ctypes.sizeof(ctypes.c_void_p)
    ctypes.memmove(table, hooks[0] - header_bytes, ctypes.sizeof(table))
    signature = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_int8)
    has_context = signature(lambda _, index: index == 0)
    table[header_words + slot] = ctypes.cast(has_context, ctypes.c_void_p)
    hooks[0] = ctypes.addressof(table) + header_bytes
    for kept in table, has_context:  # C++ reads them after Python has shut down
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))
