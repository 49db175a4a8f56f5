"""A padded 3×3 conv in a quarter of the multiplications: Winograd's F(4×4, 3×3).

Each 6×6 tile of the input and each kernel are mapped to 36 values, in which the conv is 36
independent matrix products (Lavin and Gray, arXiv:1509.09308). cuDNN can do this on a GPU by
itself. torch's CPU convs never do.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from math import isqrt, prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from rdnet_mm.ops.checking import Example
from rdnet_mm.ops.dispatch import FastOp, autocast_dtype, is_tracing

# Tiles transformed at once: enough to fill a matrix product, and few enough to stay near the cache.
CHUNK_TILES = 192


def conv3x3_reference(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.conv2d(x, weight, bias, padding=1)


def _torch_form(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if is_tracing() or not _is_faster(x, weight):
        return conv3x3_reference(x, weight, bias)
    out = winograd_conv(x, weight)
    if bias is not None:
        out += bias.view(-1, 1, 1)
    return out.contiguous() if x.is_contiguous() else out


def _is_faster(x: Tensor, weight: Tensor) -> bool:
    n, _, height, width = x.shape
    return (
        x.is_cpu
        and x.dtype in (torch.float32, torch.float64)  # half precision would round too much
        and min(weight.shape[:2]) >= 128  # the transforms' cost does not grow with the channels
        and min(height, width) >= 6
        and n * height * width >= 1024
        and autocast_dtype(x) is None
    )


@cache
def _transforms(dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Matrices for flattened tiles: input (36, 36), kernel (36, 9) and output (16, 36).

    They evaluate and interpolate polynomials at these points and infinity. The points round less
    than the usual 0, ±1, ±2.
    """
    points = torch.tensor([0, 2 / 3, -2 / 3, 1.5, -1.5], dtype=torch.float64, device='cpu')

    def evaluate(terms: int) -> Tensor:
        leading = points.new_tensor([[0] * (terms - 1) + [1]])
        return torch.cat([torch.linalg.vander(points, N=terms), leading])

    factors = [m.contiguous() for m in (evaluate(6).inverse().T, evaluate(3), evaluate(4).T)]
    to_input, to_kernel, to_output = (torch.kron(m, m).to(dtype) for m in factors)
    return to_input, to_kernel, to_output


def _chunks(x: Tensor) -> Iterator[tuple[slice, slice]]:
    """Runs of images and of their rows, for (N, H, W, C)."""
    n, height, width, _ = x.shape
    rows = 4 * max(CHUNK_TILES // -(-width // 4), 1)
    images = max(rows // (height + -height % 4), 1)
    for first in range(0, n, images):
        for top in range(0, height, rows):
            yield slice(first, first + images), slice(top, min(top + rows, height))


class _Scratch:
    """Buffers that the chunks reuse. Allocating for each would take longer than the arithmetic."""

    def __init__(self, like: Tensor) -> None:
        self.buffers: dict[str, Tensor] = defaultdict(lambda: like.new_empty(0))

    def __call__(self, name: str, *shape: int) -> Tensor:
        if len(self.buffers[name]) < prod(shape):
            self.buffers[name] = self.buffers[name].new_empty(prod(shape))
        return self.buffers[name][: prod(shape)].view(shape)


def _transformed(
    x: Tensor, chunk: tuple[slice, slice], matrix: Tensor, scratch: _Scratch, name: str
) -> Tensor:
    """`matrix` applied to each of the chunk's tiles: (36, tiles, C).

    A matrix of 36 columns takes each 4×4 tile with the pixels around it, and one of 16 without.
    """
    (images, rows), side = chunk, isqrt(matrix.shape[1])
    halo, (_, height, width, channels) = (side - 4) // 2, x.shape
    top, bottom = rows.start - halo, rows.stop + -rows.stop % 4 + halo
    part = x[images, max(top, 0) : bottom]
    padded = scratch(name, len(part), bottom - top, width + -width % 4 + 2 * halo, channels).zero_()
    padded[:, max(-top, 0) : min(bottom, height) - top, halo : halo + width] = part
    tiles = padded.unfold(1, side, 4).unfold(2, side, 4).permute(4, 5, 0, 1, 2, 3)
    flat = scratch('tiles', *tiles.shape).copy_(tiles).view(side * side, -1)
    return torch.mm(matrix, flat, out=scratch(name, 36, flat.shape[1])).view(36, -1, channels)


def _convolve(x: Tensor, taps: Tensor) -> Tensor:
    """(N, H, W, C_in) and (3, 3, C_in, C_out) to (N, H, W, C_out)."""
    to_input, to_kernel, to_output = _transforms(x.dtype)
    in_channels, channels = taps.shape[2:]
    kernel = (to_kernel @ taps.reshape(9, -1)).view(36, in_channels, channels)
    out, scratch = x.new_empty(*x.shape[:3], channels), _Scratch(x)
    for chunk in _chunks(x):
        inputs = _transformed(x, chunk, to_input, scratch, 'inputs')
        count, target = inputs.shape[1], out[chunk]
        products = torch.bmm(inputs, kernel, out=scratch('tiles', 36, count, channels))
        tiles = torch.mm(
            to_output, products.flatten(1), out=scratch('inputs', 16, count * channels)
        )
        n, height, width, _ = target.shape
        pixels = tiles.view(4, 4, n, -1, -(-width // 4), channels).permute(2, 3, 0, 4, 1, 5)
        if height % 4 or width % 4:
            whole = scratch('tiles', *pixels.shape).copy_(pixels)
            target.copy_(whole.flatten(3, 4).flatten(1, 2)[:, :height, :width])
        else:
            target.view(pixels.shape).copy_(pixels)
    return out


def _taps_gradient(x: Tensor, grad: Tensor) -> Tensor:
    """(N, H, W, C_in) and (N, H, W, C_out) to (3, 3, C_in, C_out)."""
    to_input, to_kernel, to_output = _transforms(x.dtype)
    in_channels, channels = x.shape[3], grad.shape[3]
    kernel, scratch = x.new_zeros(36, in_channels, channels), _Scratch(x)
    for chunk in _chunks(x):
        inputs = _transformed(x, chunk, to_input, scratch, 'inputs')
        kernel.baddbmm_(inputs.mT, _transformed(grad, chunk, to_output.T, scratch, 'products'))
    return (to_kernel.T @ kernel.flatten(1)).view(3, 3, in_channels, channels)


class _WinogradConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        out = _convolve(x.permute(0, 2, 3, 1), weight.permute(2, 3, 1, 0))
        return out.permute(0, 3, 1, 2).detach()  # not a view, so that callers may write to it

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        grad = grad.permute(0, 2, 3, 1)
        grad_x = grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_x = _convolve(grad, weight.flip(2, 3).permute(2, 3, 0, 1)).permute(0, 3, 1, 2)
        if ctx.needs_input_grad[1]:
            grad_weight = _taps_gradient(x.permute(0, 2, 3, 1), grad).permute(3, 2, 0, 1)
        return grad_x, grad_weight


#: `F.conv2d(x, weight, padding=1)` for a (C_out, C_in, 3, 3) weight, channels-last.
winograd_conv = _WinogradConv.apply


def _example(make: Example) -> tuple[Any, ...]:
    side = 64 if make.large else 23
    x = make.normal(2, 128, side, side).to(make.dtype).requires_grad_()
    return x, make.parameter(128, 128, 3, 3), make.parameter(128)


#: `F.conv2d(x, weight, bias, padding=1)`, with Winograd's algorithm where that is faster.
conv3x3 = FastOp('conv3x3', conv3x3_reference, _torch_form, _example)
