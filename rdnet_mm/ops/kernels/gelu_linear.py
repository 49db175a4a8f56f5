"""GELU followed by a narrow linear layer. The activations never reach memory, in either pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rdnet_mm.ops.kernels.common import (
    INTERPRETED,
    alignment,
    cdiv,
    dot,
    kernel_op,
    launch,
    padded,
    part_count,
    round_to,
    tile,
)

#: Values of the weight's gradient that one program of the backward pass keeps in registers.
WEIGHT_TILE = 2**13


@triton.jit
def _normal(x):
    """The normal distribution and its density, to float32's precision.

    This is formula 26.2.17 of Abramowitz and Stegun, whose error is below 7.5e-8. It takes one
    exponential for both, where `erf` and the density would take one each.
    """
    density = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    t = 1 / (1 + 0.2316419 * tl.abs(x))
    series = 0.31938153 + t * (
        -0.356563782 + t * (1.781477937 + t * (1.330274429 * t - 1.821255978))
    )
    tail = density * t * series
    return tl.where(x < 0, tail, 1 - tail), density


@triton.jit
def _operand(x, dtype: tl.constexpr):
    """Float32 `x` as an operand of a matrix product, computed once and shared among the warps.

    Before Hopper, Triton would have every warp that needs a value compute its GELU again, up to
    eight times over. It cannot move work across an assembly block, even an empty one.
    """
    x = round_to(x, dtype)
    if not INTERPRETED:
        x = tl.inline_asm_elementwise('', '=r,0', [x], x.dtype, is_pure=False, pack=2)
    return x


@triton.jit(do_not_specialize=['height', 'width', 'out_width'])
def _forward(
    x_ptr, x_bias_ptr, weight_ptr, bias_ptr, out_ptr, height, width, out_width,
    ALIGN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, OUTPUTS: tl.constexpr,
):  # fmt: skip
    width *= ALIGN
    out_width *= ALIGN
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    outputs = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    total = tl.zeros((ROWS, OUTPUTS), tl.float32)
    for left in range(0, width, COLUMNS):
        columns = left + tl.arange(0, COLUMNS)
        across, down = columns[None, :], columns[:, None]
        x = tl.load(x_ptr + rows * width + across, (rows < height) & (across < width), other=0.0)
        x_bias = tl.load(x_bias_ptr + across, across < width, other=0.0)
        x = x.to(tl.float32) + x_bias.to(tl.float32)
        inside = (down < width) & (outputs < out_width)
        weight = tl.load(weight_ptr + outputs * width + down, inside, other=0.0)
        cdf, _ = _normal(x)
        total += dot(_operand(x * cdf, weight.dtype), weight)
    total += tl.load(bias_ptr + outputs, outputs < out_width, other=0.0).to(tl.float32)
    out = round_to(total, out_ptr.dtype.element_ty)
    tl.store(out_ptr + rows * out_width + outputs, out, (rows < height) & (outputs < out_width))


@triton.jit(do_not_specialize=['height', 'width', 'out_width'])
def _backward(
    grad_ptr, x_ptr, x_bias_ptr, weight_ptr, d_x_ptr, parts_ptr, height, width, out_width,
    ALIGN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, OUTPUTS: tl.constexpr,
):  # fmt: skip
    """A program owns some of the weight's columns, and goes down its part of the rows.

    Its tiles of `x` are transposed, so that each warp has columns of its own in both products.
    """
    width *= ALIGN
    out_width *= ALIGN
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    part, outputs = tl.program_id(1), tl.arange(0, OUTPUTS)[None, :]
    in_weight = (outputs < out_width) & (columns < width)
    weight = tl.load(weight_ptr + outputs * width + columns, in_weight, other=0.0)
    x_bias = tl.load(x_bias_ptr + columns, columns < width, other=0.0).to(tl.float32)
    d_weight = tl.zeros((COLUMNS, OUTPUTS), tl.float32)
    d_x_bias = tl.zeros((COLUMNS,), tl.float32)
    for top in range(part * ROWS, height, tl.num_programs(1) * ROWS):
        rows = (top + tl.arange(0, ROWS)).to(tl.int64)
        down, across = rows[:, None], rows[None, :]
        in_grad = (down < height) & (outputs < out_width)
        grad = tl.load(grad_ptr + down * out_width + outputs, in_grad, other=0.0)
        offsets, inside = across * width + columns, (across < height) & (columns < width)
        x = tl.load(x_ptr + offsets, inside, other=0.0).to(tl.float32) + x_bias
        cdf, density = _normal(x)
        d_x = dot(weight, tl.trans(grad)) * (cdf + x * density)
        tl.store(d_x_ptr + offsets, round_to(d_x, weight.dtype), inside)
        d_weight += dot(_operand(x * cdf, weight.dtype), grad)
        d_x_bias += tl.sum(d_x, 1)
    own = parts_ptr + part * (out_width + 1) * width + columns
    tl.store(own + outputs * width, d_weight, in_weight)
    tl.store(own + out_width * width, d_x_bias[:, None], columns < width)


@kernel_op(
    '(Tensor x, Tensor x_bias, Tensor weight, Tensor bias) -> Tensor',
    flops=lambda x, x_bias, weight, bias: 2 * x[0] * x[1] * weight[0],
)
def gelu_linear(x: Tensor, x_bias: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`F.linear(F.gelu(x + x_bias), weight, bias)`, for half-precision matrices."""
    (height, width), out_width = x.shape, weight.shape[0]
    out, align = x.new_empty(height, out_width), alignment(width, out_width)
    rows, outputs = tile(64, height), min(padded(out_width, least=16), 256)
    launch(
        _forward,
        (cdiv(height, rows), cdiv(out_width, outputs)),
        *(x, x_bias, weight, bias, out, height, width // align, out_width // align),
        ALIGN=align,
        ROWS=rows,
        COLUMNS=tile(32, width),
        OUTPUTS=outputs,
        num_warps=4 if outputs <= 128 else 8,
    )
    return out


@kernel_op(
    '(Tensor grad, Tensor x, Tensor x_bias, Tensor weight) -> (Tensor, Tensor)',
    flops=lambda grad, x, x_bias, weight: 4 * x[0] * x[1] * weight[0],
)
def gelu_linear_backward(
    grad: Tensor, x: Tensor, x_bias: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradient of `x`, and parts that sum to `weight`'s with `x_bias`'s as one more row."""
    (height, width), out_width = x.shape, weight.shape[0]
    outputs, align = padded(out_width, least=16), alignment(width, out_width)
    columns = min(max(WEIGHT_TILE // outputs, 16), 64)
    count = part_count(height, 256, most=cdiv(512, cdiv(width, columns)))
    columns = tile(columns, width)
    d_x, parts = torch.empty_like(x), x.new_empty(count, out_width + 1, width, dtype=torch.float32)
    launch(
        _backward,
        (cdiv(width, columns), count),
        *(grad, x, x_bias, weight, d_x, parts, height, width // align, out_width // align),
        ALIGN=align,
        ROWS=tile(32, height),
        COLUMNS=columns,
        OUTPUTS=outputs,
        num_stages=2,
    )
    return d_x, parts
