"""LayerNorm over the rows of a matrix, in one pass each way and with float32 statistics."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rdnet_mm.ops.kernels.common import (
    alignment,
    cdiv,
    kernel_op,
    launch,
    padded,
    part_count,
    round_to,
    tile,
)

#: Values in a tile of four warps. A wider row gets a tile of its own, and more warps.
TILE = 2048


@triton.jit
def _normalised(x_ptr, bias_ptr, offsets, inside, columns, width, eps):
    """The rows of `x + bias` at zero mean and unit variance, and 1 / std for each."""
    x = tl.load(x_ptr + offsets, inside, other=0.0).to(tl.float32)
    if bias_ptr is not None:
        x += tl.load(bias_ptr + columns, columns < width, other=0.0).to(tl.float32)
    centred = tl.where(inside, x - tl.sum(x, 1)[:, None] / width, 0.0)
    scale = 1 / tl.sqrt(tl.sum(centred * centred, 1)[:, None] / width + eps)
    return centred * scale, scale


@triton.jit(do_not_specialize=['height', 'width'])
def _forward(
    x_ptr, bias_ptr, gain_ptr, shift_ptr, out_ptr, height, width, eps,
    ALIGN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    width *= ALIGN
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    offsets, inside = rows * width + columns, (rows < height) & (columns < width)
    normalised, _ = _normalised(x_ptr, bias_ptr, offsets, inside, columns, width, eps)
    gain = tl.load(gain_ptr + columns, columns < width).to(tl.float32)
    shift = tl.load(shift_ptr + columns, columns < width).to(tl.float32)
    out = round_to(normalised * gain + shift, out_ptr.dtype.element_ty)
    tl.store(out_ptr + offsets, out, inside)


@triton.jit(do_not_specialize=['height', 'width'])
def _backward(
    grad_ptr, x_ptr, bias_ptr, gain_ptr, d_x_ptr, parts_ptr, height, width, eps,
    ALIGN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    width *= ALIGN
    part, columns = tl.program_id(0), tl.arange(0, COLUMNS)[None, :]
    gain = tl.load(gain_ptr + columns, columns < width, other=0.0).to(tl.float32)
    d_gain = tl.zeros((ROWS, COLUMNS), tl.float32)
    d_shift = tl.zeros((ROWS, COLUMNS), tl.float32)
    d_bias = tl.zeros((ROWS, COLUMNS), tl.float32)
    for top in range(part * ROWS, height, tl.num_programs(0) * ROWS):
        rows = (top + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        offsets, inside = rows * width + columns, (rows < height) & (columns < width)
        normalised, scale = _normalised(x_ptr, bias_ptr, offsets, inside, columns, width, eps)
        grad = tl.load(grad_ptr + offsets, inside, other=0.0).to(tl.float32)
        scaled = grad * gain
        along = tl.sum(scaled * normalised, 1)[:, None]
        d_x = (scaled - (tl.sum(scaled, 1)[:, None] + normalised * along) / width) * scale
        tl.store(d_x_ptr + offsets, round_to(d_x, d_x_ptr.dtype.element_ty), inside)
        d_gain += grad * normalised
        d_shift += grad
        d_bias += tl.where(inside, d_x, 0.0)
    own = parts_ptr + part * 3 * width + columns
    tl.store(own, tl.sum(d_gain, 0)[None, :], columns < width)
    tl.store(own + width, tl.sum(d_shift, 0)[None, :], columns < width)
    tl.store(own + 2 * width, tl.sum(d_bias, 0)[None, :], columns < width)


def _tiling(height: int, width: int) -> dict[str, int]:
    columns = padded(width)
    return {
        'ALIGN': alignment(width),
        'ROWS': tile(max(TILE // columns, 1), height, growths=2),
        'COLUMNS': columns,
        'num_warps': min(4 * cdiv(columns, TILE), 16),
    }


@kernel_op(
    '(Tensor x, Tensor? bias, Tensor gain, Tensor shift, float eps, ScalarType dtype) -> Tensor'
)
def layer_norm(
    x: Tensor, bias: Tensor | None, gain: Tensor, shift: Tensor, eps: float, dtype: torch.dtype
) -> Tensor:
    """LayerNorm of the rows of `x + bias`, in `dtype`."""
    (height, width), out = x.shape, torch.empty_like(x, dtype=dtype)
    tiling = _tiling(height, width)
    sizes = height, width // tiling['ALIGN'], eps
    launch(_forward, (cdiv(height, tiling['ROWS']),), x, bias, gain, shift, out, *sizes, **tiling)
    return out


@kernel_op('(Tensor grad, Tensor x, Tensor? bias, Tensor gain, float eps) -> (Tensor, Tensor)')
def layer_norm_backward(
    grad: Tensor, x: Tensor, bias: Tensor | None, gain: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """The gradient of `x`, and (parts, 3, width) that sum to those of gain, shift and bias."""
    (height, width), d_x = x.shape, torch.empty_like(x)
    parts = x.new_empty(part_count(height, 32, most=768), 3, width, dtype=torch.float32)
    tiling = _tiling(height, width)
    sizes = height, width // tiling['ALIGN'], eps
    launch(_backward, parts.shape[:1], grad, x, bias, gain, d_x, parts, *sizes, **tiling)
    return d_x, parts
