"""Choose the form in which an operation runs: its reference, our torch form, or Triton kernels."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rdnet_mm.errors import UserError

HALF = torch.bfloat16, torch.float16
MODES = 'auto', 'always', 'never'

is_compiling = getattr(torch.compiler, 'is_compiling', None) or torch._utils.is_compiling
# An older torch cannot tell an export from a compilation, and an export must get plain operators.
_is_exporting = getattr(torch.compiler, 'is_exporting', is_compiling)


@torch.compiler.assume_constant_result
def fast_mode() -> str:
    """The value of `RDNET_MM_FAST`."""
    mode = os.environ.get('RDNET_MM_FAST') or 'auto'
    if mode not in MODES:
        raise UserError(f'RDNET_MM_FAST={mode} must be one of {", ".join(MODES)}.')
    return mode


def is_tracing() -> bool:
    """Whether `torch.compile` or an export is recording a graph."""
    return is_compiling() or torch.jit.is_tracing()


def is_exporting() -> bool:
    """Whether a graph is being exported. It will run elsewhere, so it cannot use our ops."""
    return _is_exporting() or torch.jit.is_tracing()


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype that autocast would run a conv of `x` in, or None where it is off."""
    if x.dtype == torch.float64 or x.is_meta:
        return None
    if hasattr(torch, 'get_autocast_dtype'):  # since torch 2.4
        kind = x.device.type
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    if x.is_cpu:
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None


def training_dtype(device_type: str) -> torch.dtype:
    """The precision that shipped configs train in."""
    if device_type != 'cuda':
        return torch.float32
    # `is_bf16_supported` also says yes where bfloat16 is emulated, and slow.
    return torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which a conv of `x` runs."""
    return autocast_dtype(x) or x.dtype


def feature_dtype(x: Tensor) -> torch.dtype:
    """The dtype for normalised or scaled features that are made from `x`.

    Under float16 autocast it is float32, because a layer scale of 1e-6 is subnormal in float16.
    """
    return torch.float32 if autocast_dtype(x) == torch.float16 else compute_dtype(x)


def no_autocast(x: Tensor) -> AbstractContextManager:
    return torch.autocast(x.device.type, enabled=False) if autocast_dtype(x) else nullcontext()


def upcast(x: Tensor) -> Tensor:
    """Convert half precision to float32, and leave float32 and float64 as they are."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


#: Every `FastOp` that has been imported so far, by name.
FAST_OPS: dict[str, 'FastOp'] = {}


@dataclass(frozen=True, eq=False)
class FastOp:
    """One operation in up to three forms, all with the same arguments and results.

    Calling it runs the kernel form on a GPU where that has passed its check, and the torch form
    everywhere else. `RDNET_MM_FAST=never` runs the reference.

    Attributes:
        reference: The plain definition, which the other forms are tested against.
        torch_form: A faster or leaner form, made of torch's own operators.
        kernel_form: A form that calls `torch.ops.rdnet_mm`. It may use the ops that
            `rdnet_mm.ops.kernels` registers, and must be traceable by `torch.compile`.
        example: Makes arguments for the check, from an `Example` and optionally a variant. The
            check differentiates the first result by each argument that requires a gradient.
        variant: From a call's arguments, the integers that its kernels are compiled for, such as
            the channels. Each variant is checked on its first use.
        dtypes: The compute dtypes that the kernel form takes.
    """

    name: str
    reference: Callable[..., Any]
    torch_form: Callable[..., Any]
    example: Callable[..., tuple[Any, ...]]
    kernel_form: Callable[..., Any] | None = None
    variant: Callable[..., tuple[int, ...]] = lambda *args: ()
    dtypes: tuple[torch.dtype, ...] = (*HALF, torch.float32)

    def __post_init__(self) -> None:
        FAST_OPS[self.name] = self

    def __call__(self, *args: Any) -> Any:
        """The first argument is a tensor or a sequence of them, and gives the device and dtype."""
        if fast_mode() == 'never':
            return self.reference(*args)
        x = args[0] if isinstance(args[0], Tensor) else args[0][0]
        if self.kernel_form is not None and x.is_cuda and not is_exporting():
            dtype = compute_dtype(x)
            if dtype in self.dtypes and _trusted(self.name, x.device, dtype, *self.variant(*args)):
                return self.kernel_form(*args)
        return self.torch_form(*args)


@torch.compiler.assume_constant_result
def _trusted(name: str, device: torch.device, dtype: torch.dtype, *variant: int) -> bool:
    from rdnet_mm.ops.checking import is_trusted  # it imports this module

    return is_trusted(FAST_OPS[name], device, dtype, variant)
