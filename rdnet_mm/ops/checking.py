"""Check a fast op against its reference on a device, and time it, before a run relies on it."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map

from rdnet_mm.ops.dispatch import HALF, FastOp, fast_mode, no_autocast

#: A kernel form is refused if it takes more than this many times as long as the torch form.
CLEARLY_SLOWER = 1.5
#: The GPU sleeps for this many cycles (a few ms) before a timing, so the CPU can queue the kernels.
HEAD_START = 2**23

Form = Callable[..., Any]
logger = logging.getLogger('rdnet_mm')

_passed: set[tuple[FastOp, torch.device, torch.dtype, tuple[int, ...]]] = set()
_refused: set[tuple[FastOp, torch.device, torch.dtype]] = set()


class Example:
    """Makes an op's example arguments, without touching the random state of the run.

    Attributes:
        large: Whether they are for timing. Those for checking are small, and of odd sizes.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype, large: bool) -> None:
        self.device, self.dtype, self.large = device, dtype, large
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        """Float32 values. A large example repeats them, since drawing is slow on the host."""
        count = torch.Size(shape).numel()
        drawn = torch.randn(min(count, 2**18 - 1), generator=self.generator).to(self.device)
        return drawn.repeat(-(-count // len(drawn)))[:count].view(shape)

    def integers(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=self.generator).to(self.device)

    def parameter(self, *shape: int) -> Tensor:
        """A float32 weight or bias, scaled so that a layer keeps its input's variance."""
        return (self.normal(*shape) / torch.Size(shape[1:]).numel() ** 0.5).requires_grad_()

    def features(self, channels: int, stride: int = 1) -> Tensor:
        """A channels-last (N, channels, H, W) map, `stride` times smaller than the largest one."""
        values = 2**18 if self.device.type == 'cpu' else 2**23
        side = max(int((values / 2 / channels) ** 0.5), 8)
        size = (side, side) if self.large else (9, 13)
        x = self.normal(2, *(-(-length // stride) for length in size), channels).to(self.dtype)
        return x.permute(0, 3, 1, 2).requires_grad_()


@dataclass(frozen=True)
class Verdict:
    """The result of checking one form of an op. `problem` is None if the form may be used.

    Attributes:
        error: The largest relative error of its results and gradients.
        seconds, rival_seconds: Its forward plus backward time, and that of the form it replaces.
    """

    problem: str | None
    error: float | None = None
    seconds: float | None = None
    rival_seconds: float | None = None


def is_trusted(
    op: FastOp, device: torch.device, dtype: torch.dtype, variant: tuple[int, ...]
) -> bool:
    """Whether to run `op`'s kernel form. It is checked on the first use of each variant.

    Once a variant fails, all unchecked variants are refused too. Those that passed stay in use,
    because activation checkpointing must recompute a layer in the same form as it first ran.
    """
    if (op, device, dtype, variant) in _passed:
        return True
    if (op, device, dtype) in _refused:
        return False
    if fast_mode() == 'always':
        import_module('rdnet_mm.ops.kernels')  # only now, since it imports Triton
        return True
    problem = check_kernel(op, device, dtype, variant).problem
    if problem:
        _refused.add((op, device, dtype))
        logger.warning(
            f'The Triton kernel for {op.name} is not used in {dtype} on {device}, because it '
            f"{problem}. torch's own operators compute the same result. "
            '`rdnet-mm doctor` checks every kernel.'
        )
    else:
        _passed.add((op, device, dtype, variant))
    return not problem


def check_kernel(
    op: FastOp, device: torch.device, dtype: torch.dtype, variant: tuple[int, ...] = ()
) -> Verdict:
    """Check `op`'s kernel form against its reference, and time it against its torch form."""
    assert op.kernel_form is not None
    try:
        import_module('rdnet_mm.ops.kernels')
        verdict = check(op, op.kernel_form, op.torch_form, device, dtype, variant)
    except torch.cuda.OutOfMemoryError:
        raise  # a full GPU is not the kernel's fault
    except Exception as error:  # Triton, the C compiler and the driver each fail in their own way
        reason = str(error).strip().rpartition('\n')[2]
        return Verdict(f'does not build ({type(error).__name__}: {reason})')
    slowdown = (verdict.seconds or 0) / (verdict.rival_seconds or 1)
    if slowdown > CLEARLY_SLOWER:
        return replace(verdict, problem=f'takes {slowdown:.1f} times as long')
    return verdict


def check(
    op: FastOp,
    form: Form,
    rival: Form,
    device: torch.device,
    dtype: torch.dtype,
    variant: tuple[int, ...] = (),
) -> Verdict:
    """`compare`, and if `form` agrees with the reference, time it beside `rival`."""
    verdict = compare(op, form, device, dtype, variant)
    if verdict.problem:
        return verdict
    large = not _is_interpreted()  # the interpreter would take minutes
    with _isolated(device, dtype):
        args = op.example(Example(device, dtype, large), *variant)
        works = [partial(results, f, args) for f in (form, rival)]
        return Verdict(None, verdict.error, *_best_seconds(works, device))


def compare(
    op: FastOp, form: Form, device: torch.device, dtype: torch.dtype, variant: tuple[int, ...] = ()
) -> Verdict:
    """Compare the results and gradients of `form` with those of `op`'s reference in float64."""
    with _isolated(device, dtype):
        args = op.example(Example(device, dtype, large=False), *variant)
        truth = results(op.reference, tree_map(_in_float64, args))
        errors, usual = (list(map(_error, results(f, args), truth)) for f in (form, op.reference))
    # The tolerance is twice the reference's own rounding error, plus the eps of the input's dtype.
    # Boxes stay in float32 under autocast, so for them it is too tight for any match to differ.
    unit = max(torch.finfo(tree_flatten(args)[0][0].dtype).eps, 1e-4)
    for error, allowed in zip(errors, usual, strict=True):
        if not error <= 2 * allowed + unit:  # which also catches NaN
            return Verdict(f'disagrees with its reference (relative error {error:.1e})', error)
    return Verdict(None, max(errors))


@contextmanager
def _isolated(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Suspend the caller's gradient mode, autocast, checkpointing and deterministic mode."""
    half = dtype in HALF
    strict = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    # Some references use atomic adds, which `randomness.deterministic` forbids.
    torch._C._set_deterministic_algorithms(False)  # the public function imports the compiler
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autograd.set_multithreading_enabled(False),  # backward stays on this thread
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
            torch.autocast(device.type, dtype if half else None, half, cache_enabled=False),
        ):
            yield
    finally:
        torch._C._set_deterministic_algorithms(strict, warn_only=warn_only)


def _in_float64(x: Any) -> Any:
    if isinstance(x, Tensor) and x.is_floating_point():
        return x.detach().double().requires_grad_(x.requires_grad)
    return x


def results(form: Form, args: tuple[Any, ...]) -> list[Tensor]:
    """The outputs of `form`, and then the gradients of the first one."""
    outputs = tree_flatten(form(*args))[0]
    inputs = [x for x in tree_flatten(args)[0] if isinstance(x, Tensor) and x.requires_grad]
    if not inputs:
        return outputs
    # Backward runs outside autocast in training, too.
    with no_autocast(inputs[0]):
        return [*outputs, *torch.autograd.grad(outputs[0], inputs, outputs[0].detach())]


def _error(got: Tensor, truth: Tensor) -> float:
    """The relative error, or for labels and booleans the fraction that differ."""
    if not truth.is_floating_point():
        return float((got != truth).double().mean())
    size = truth.detach().norm().clamp(min=1e-30)  # a map that no box reads has a gradient of zero
    return float((got.detach().double() - truth.detach()).norm() / size)


def _is_interpreted() -> bool:
    """Whether Triton runs its kernels on the host, in NumPy."""
    return os.environ.get('TRITON_INTERPRET') == '1'


def _best_seconds(works: list[Any], device: torch.device, repeats: int = 4) -> list[float]:
    """The shortest time of each of `works`. They take turns, so that other load slows all alike."""
    rounds = [[_seconds(work, device) for work in works] for _ in range(repeats)]
    return list(map(min, zip(*rounds, strict=True)))


def _seconds(work: Callable[[], Any], device: torch.device) -> float:
    """How long `work` occupies `device`.

    In training the host queues launches while the GPU is busy with earlier ones. An idle GPU would
    finish an example sooner than Python can launch it, and only Python would be timed.
    """
    if device.type != 'cuda' or _is_interpreted():
        began = time.perf_counter()
        work()
        return time.perf_counter() - began
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with torch.cuda.device(device):
        torch.cuda._sleep(HEAD_START)
        start.record()
        work()
        end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3
