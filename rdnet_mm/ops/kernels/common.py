"""What all kernels share: registering and launching them, and running in Triton's interpreter.

A kernel's integer arguments are listed in `do_not_specialize`, so that it is compiled once and not
again for each image size. A width then comes as `width // ALIGN`, and the kernel multiplies it
back: the compiler loads 16 bytes at a time only if it can see that rows are aligned.
"""

from collections.abc import Callable
from math import gcd
from typing import Any, TypeVar, cast

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

Function = TypeVar('Function', bound=Callable[..., Any])

_library = torch.library.Library('rdnet_mm', 'FRAGMENT')


@triton.jit
def _probe() -> None:
    pass


#: Whether `TRITON_INTERPRET=1` has the kernels run in NumPy.
INTERPRETED = tl.constexpr(not isinstance(_probe, triton.JITFunction))
#: The interpreter takes as long over a small tile as a large one, so it gets larger ones.
TILE_GROWTH = 16 if INTERPRETED else 1


def kernel_op(
    schema: str, flops: Callable[..., int] | None = None, strided: int = 0
) -> Callable[[Function], Function]:
    """Register a function that allocates its results and calls `launch` once, and does no more.

    The same function gives `torch.compile` the results' shapes, since `launch` skips meta tensors.

    Args:
        flops: From the arguments, with shapes in place of tensors, the FLOPs of matrix products.
        strided: How many of the first arguments may be strided. Other tensors must be contiguous.
    """

    def register(function: Function) -> Function:
        def checked(*args: Any) -> Any:
            require_contiguous(*args[strided:])
            return function(*args)

        name = function.__name__
        _library.define(name + schema)
        for key in 'CompositeExplicitAutograd', 'Meta':
            _library.impl(name, checked, key)
        if flops:
            register_flop_formula(getattr(torch.ops.rdnet_mm, name))(
                lambda *args, out_shape: flops(*args)
            )
        return function

    return register


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Run `kernel` on the device of its first argument, which must be a tensor."""
    if not args[0].is_meta and all(grid):
        with torch.cuda.device_of(args[0]):
            kernel[grid](*args, **constants)


def require_contiguous(*args: Any) -> None:
    """Check each tensor and each list of tensors among `args`."""
    for arg in args:
        if isinstance(arg, list):
            require_contiguous(*arg)
        elif isinstance(arg, Tensor) and not arg.is_contiguous():
            raise ValueError(f'A kernel got {arg.shape} with the strides {arg.stride()}.')


def alignment(*widths: int) -> int:
    """The largest power of two, up to 8, that divides all of `widths`."""
    return gcd(8, *map(int, widths))


def padded(width: int, least: int = 1) -> int:
    """The side of a tile that holds `width` values."""
    return max(triton.next_power_of_2(int(width)), least)


def tile(side: int, length: int, growths: int = 1) -> int:
    """The side of the tiles along an axis of `length`. On a GPU it is `side`.

    Args:
        growths: The power of `TILE_GROWTH` in the interpreter. A tile's axes may total 2.
    """
    if TILE_GROWTH == 1 or not isinstance(length, int):
        return side
    return min(side * TILE_GROWTH**growths, padded(length, least=side))


def part_count(rows: int, least_rows: int, most: int) -> int:
    """How many programs share a sum over `rows`. torch adds up their parts, in a fixed order."""
    limits = cdiv(rows, least_rows * TILE_GROWTH), cdiv(most, TILE_GROWTH**2)
    return cast(int, torch.sym_min(*limits))  # unlike `min`, this causes no recompilation


def cdiv(length: int, side: int) -> int:
    return (length + side - 1) // side


@triton.jit
def round_to(x, dtype: tl.constexpr):
    """Float32 `x` in `dtype`. The interpreter would truncate to bfloat16, where a GPU rounds."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        bits = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        result = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(dtype)
    return result


@triton.jit
def dot(a, b):
    """The float32 product of two half-precision tiles. The interpreter has no bfloat16 product."""
    if INTERPRETED:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b)
