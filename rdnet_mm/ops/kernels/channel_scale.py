"""Scale each image's channels by a gate, a layer scale and a drop path factor, in one pass."""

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

TILE = 4096


@triton.jit
def _factors(logits_ptr, gamma_ptr, keep_ptr, image, columns, width):
    """One image's gate, the gate's slope, the layer scale and the drop path factor."""
    ones = tl.full(columns.shape, 1.0, tl.float32)
    gate, slope, gamma, keep = ones, ones, ones, ones
    if logits_ptr is not None:
        logits = tl.load(logits_ptr + image * width + columns, columns < width, other=0.0)
        gate = tl.minimum(tl.maximum(logits / 6 + 0.5, 0.0), 1.0)
        slope = tl.where(tl.abs(logits) < 3, ones / 6, 0.0)
    if gamma_ptr is not None:
        gamma = tl.load(gamma_ptr + columns, columns < width, other=0.0).to(tl.float32)
    if keep_ptr is not None:
        keep = ones * tl.load(keep_ptr + image).to(tl.float32)
    return gate, slope, gamma, keep


@triton.jit(do_not_specialize=['pixels', 'width', 'stride'])
def _scale(
    x_ptr, logits_ptr, gamma_ptr, keep_ptr, spread_ptr, out_ptr, pixels, width, stride,
    ALIGN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    width *= ALIGN
    stride *= ALIGN
    tiles = (pixels + ROWS - 1) // ROWS
    image = (tl.program_id(0) // tiles).to(tl.int64)
    rows = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    gate, _, gamma, keep = _factors(logits_ptr, gamma_ptr, keep_ptr, image, columns, width)
    inside = (rows < pixels) & (columns < width)
    rows = image * pixels + rows
    out = tl.load(x_ptr + rows * stride + columns, inside).to(tl.float32) * (gate * gamma * keep)
    if spread_ptr is not None:
        out += tl.load(spread_ptr + image * width + columns, columns < width) / pixels
    tl.store(out_ptr + rows * width + columns, round_to(out, out_ptr.dtype.element_ty), inside)


@triton.jit(do_not_specialize=['pixels', 'width', 'stride'])
def _gradients(
    grad_ptr, x_ptr, logits_ptr, gamma_ptr, keep_ptr, parts_ptr, pixels, width, stride,
    ALIGN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    width *= ALIGN
    stride *= ALIGN
    image, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    columns = tl.arange(0, COLUMNS)[None, :]
    products = tl.zeros((ROWS, COLUMNS), tl.float32)
    for top in range(part * ROWS, pixels, tl.num_programs(1) * ROWS):
        within = top + tl.arange(0, ROWS)[:, None]
        rows, inside = image * pixels + within, (within < pixels) & (columns < width)
        grad = tl.load(grad_ptr + rows * stride + columns, inside, other=0.0).to(tl.float32)
        products += grad * tl.load(x_ptr + rows * width + columns, inside, other=0.0).to(tl.float32)
    gate, slope, gamma, keep = _factors(logits_ptr, gamma_ptr, keep_ptr, image, columns, width)
    total = tl.sum(products, 0)[None, :] * keep
    own = parts_ptr + (image * tl.num_programs(1) + part) * 2 * width + columns
    tl.store(own, total * gate, columns < width)
    tl.store(own + width, total * gamma * slope, columns < width)


def _layout(x: Tensor) -> tuple[tuple[int, int, int], dict[str, int]]:
    """The sizes and the tiling for `x`, which may be a slice of a tensor with more channels."""
    images, pixels, width = x.shape
    stride = x.stride(1) if pixels > 1 else x.stride(0)
    if (width > 1 and x.stride(2) != 1) or (images > 1 and x.stride(0) != pixels * stride):
        raise ValueError(f'A kernel got {x.shape} with the strides {x.stride()}.')
    align, columns = alignment(width, stride), padded(width)
    rows = tile(max(TILE // columns, 1), pixels, growths=2)
    return (pixels, width // align, stride // align), dict(ALIGN=align, ROWS=rows, COLUMNS=columns)


@kernel_op(
    '(Tensor x, Tensor? logits, Tensor? gamma, Tensor? keep, Tensor? spread, ScalarType dtype) '
    '-> Tensor',
    strided=1,
)
def channel_scale(
    x: Tensor,
    logits: Tensor | None,
    gamma: Tensor | None,
    keep: Tensor | None,
    spread: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """`x * hardsigmoid(logits) * gamma * keep + spread / pixels`, in `dtype`.

    Args:
        x: (N, pixels, C).
        logits, spread: (N, C), in float32.
        gamma, keep: (C,) and (N,).
    """
    out, (sizes, tiling) = x.new_empty(x.shape, dtype=dtype), _layout(x)
    grid = (x.shape[0] * cdiv(x.shape[1], tiling['ROWS']),)
    launch(_scale, grid, x, logits, gamma, keep, spread, out, *sizes, **tiling)
    return out


@kernel_op(
    '(Tensor grad, Tensor x, Tensor? logits, Tensor? gamma, Tensor? keep) -> Tensor', strided=1
)
def channel_scale_gradients(
    grad: Tensor, x: Tensor, logits: Tensor | None, gamma: Tensor | None, keep: Tensor | None
) -> Tensor:
    """(N, parts, 2, C) that sum to each image's gradients of `gamma` and of `logits`."""
    (images, pixels, width), (sizes, tiling) = x.shape, _layout(grad)
    parts = x.new_empty(images, part_count(pixels, 256, most=128), 2, width, dtype=torch.float32)
    launch(_gradients, parts.shape[:2], grad, x, logits, gamma, keep, parts, *sizes, **tiling)
    return parts
