"""Measure a function's time, memory and multiply-accumulates."""

import os
import platform
import re
import time
from collections.abc import Callable, Sequence
from itertools import accumulate
from pathlib import Path
from statistics import median

import torch
from torch.utils.flop_counter import FlopCounterMode

Work = Callable[[], object]


def median_seconds(works: Sequence[Work], device: torch.device, repeats: int) -> list[float]:
    """Time `works` after a warm-up, interleaved so that changing load affects them equally."""

    def once(work: Work) -> float:
        start = time.perf_counter()
        work()
        if device.type == 'cuda':
            torch.cuda.synchronize(device)
        return time.perf_counter() - start

    warm_ups = 3 if device.type == 'cuda' else 1
    rounds = [[once(work) for work in works] for _ in range(warm_ups + repeats)]
    return [median(times) for times in zip(*rounds[warm_ups:], strict=True)]


def peak_bytes(work: Work, device: torch.device) -> int:
    """The most memory that tensors take during `work`, above what they took before it."""
    if device.type == 'cuda':
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault('KINETO_LOG_LEVEL', '6')  # or it prints as it starts and stops
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    assert profile.kineto_results is not None
    # The profiler lists each thread's events in the order that they happened.
    changes = [e.nbytes() for e in profile.kineto_results.events() if e.name() == '[memory]']
    return max(accumulate(changes, initial=0))


def macs(work: Work) -> int:
    """The multiply-accumulates of the convs and matrix products in `work`."""
    with FlopCounterMode(display=False) as counter:
        # Its per-module counts need global hooks, which would turn our fused ops off.
        if hasattr(counter, 'mod_tracker'):  # torch 2.1 has none
            counter.mod_tracker.__exit__()
        work()
    return counter.get_total_flops() // 2


def hardware(device: torch.device) -> str:
    if device.type == 'cuda':
        return torch.cuda.get_device_name(device)
    info = Path('/proc/cpuinfo')
    name = re.search(r'model name\s*: (.+)', info.read_text()) if info.exists() else None
    cpu = name[1] if name else platform.machine()
    return f'{cpu} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads'
