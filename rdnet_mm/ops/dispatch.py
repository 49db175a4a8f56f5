"""When the fast paths apply."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def is_tracing() -> bool:
    """Whether `torch.compile` or an export is recording. Both are best given plain operators."""
    compiling = getattr(torch.compiler, 'is_compiling', None) or torch._utils.is_compiling  # 2.1
    return compiling() or torch.jit.is_tracing()


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype that autocast would run a conv of `x` in, or None where it is off."""
    if x.dtype == torch.float64 or x.is_meta:
        return None
    # This asks autocast itself, whose query functions differ between torch's versions.
    probe = x.new_empty(0, 0, dtype=torch.float32)
    dtype = torch.mm(probe, probe).dtype
    return None if dtype == torch.float32 else dtype


def no_autocast(x: Tensor) -> AbstractContextManager:
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)


def widen(x: Tensor) -> Tensor:
    """`x` in float32, unless it is wider already."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
