"""The body of RDNet's mixer: depthwise conv → LayerNorm → 1×1 conv → GELU → 1×1 conv."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from rdnet_mm.ops.dispatch import autocast_dtype, is_tracing, no_autocast, widen

# Hidden values alive at once: what a CPU's cache holds, and what keeps a GPU busy.
CPU_TILE = 2**21
GPU_TILE = 2**26
#: A hidden tensor is stored only if it has at most this many values and is slow to compute again.
MOST_STORED = 5 * 2**20
SLOW_FROM_CHANNELS = 256
#: On AMD processors MKL's matmul does not use AVX-512, and oneDNN's conv does.
CONV_IS_FASTER = torch.backends.cpu.get_cpu_capability() == 'AVX512'


class MixerWeights(NamedTuple):
    """Each layer's weight and bias, in order. The convs' weights have four dimensions."""

    spatial: Tensor
    spatial_bias: Tensor
    gain: Tensor
    shift: Tensor
    expand: Tensor
    expand_bias: Tensor
    project: Tensor
    project_bias: Tensor


def mix_reference(x: Tensor, w: MixerWeights, dilation: int, eps: float) -> Tensor:
    """(N, C, H, W) to (N, C_out, H, W)."""
    x = _depthwise(x, w, dilation).permute(0, 2, 3, 1)
    x = F.layer_norm(x, w.gain.shape, w.gain, w.shift, eps).permute(0, 3, 1, 2)
    return F.conv2d(F.gelu(F.conv2d(x, w.expand, w.expand_bias)), w.project, w.project_bias)


def mix(x: Tensor, w: MixerWeights, dilation: int, eps: float) -> Tensor:
    """`mix_reference`, a run of pixels at a time.

    The reference keeps 11 times the size of `x` for backward. On a large map this keeps only `x`.
    """
    if is_tracing():
        return mix_reference(x, w, dilation, eps)
    dtype = autocast_dtype(x) or x.dtype
    norm = {'gain': widen(w.gain), 'shift': widen(w.shift)}
    w = MixerWeights(*(tensor.to(dtype) for tensor in w))._replace(**norm)
    store = (
        torch.is_grad_enabled()
        and x.shape[1] >= SLOW_FROM_CHANNELS
        and x.numel() // x.shape[1] * len(w.expand) <= MOST_STORED
    )
    with no_autocast(x):
        return _Mix.apply(dilation, eps, store, x.to(dtype), *w).permute(0, 3, 1, 2)


def _depthwise(x: Tensor, w: MixerWeights, dilation: int) -> Tensor:
    channels, _, size, _ = w.spatial.shape
    return F.conv2d(x, w.spatial, w.spatial_bias, 1, size // 2 * dilation, dilation, channels)


def _conv_backward(
    grad: Tensor, x: Tensor, weight: Tensor, dilation: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the input, weight and bias of a conv that keeps the size."""
    padding, groups = weight.shape[2] // 2 * dilation, x.shape[1] // weight.shape[1]
    geometry = [1, 1], [padding] * 2, [dilation] * 2, False, [0, 0], groups
    return torch.ops.aten.convolution_backward(
        grad, x, weight, [len(weight)], *geometry, [True] * 3
    )


def _image(pixels: Tensor) -> Tensor:
    return pixels[None, None].permute(0, 3, 1, 2)


def _pixels(image: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).flatten(0, 2)


def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A 1×1 conv of (P, C) pixels."""
    if x.is_cpu and CONV_IS_FASTER:
        return _pixels(F.conv2d(_image(x), weight, bias))
    return F.linear(x, weight.flatten(1), bias)


def _linear_backward(grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if x.is_cpu and CONV_IS_FASTER:
        d_x, d_weight, d_bias = _conv_backward(_image(grad), _image(x), weight)
        return _pixels(d_x), d_weight, d_bias
    return grad @ weight.flatten(1), (grad.T @ x).view_as(weight), grad.sum(0)


def _tiles(pixels: Tensor, hidden: int) -> Iterator[slice]:
    count = -(-len(pixels) * hidden // (CPU_TILE if pixels.is_cpu else GPU_TILE))
    rows = -(-len(pixels) // count)
    return (slice(top, top + rows) for top in range(0, len(pixels), rows))


class _Mix(torch.autograd.Function):
    """Returns (N, H, W, C_out)."""

    @staticmethod
    def forward(ctx: Any, dilation: int, eps: float, store: bool, *tensors: Tensor) -> Tensor:
        x, w = tensors[0], MixerWeights(*tensors[1:])
        mixed = _pixels(_depthwise(x, w, dilation))
        out, stored = x.new_empty(len(x), *x.shape[2:], len(w.project)), [mixed] * store
        for rows in _tiles(mixed, len(w.expand)):
            normed = F.layer_norm(widen(mixed[rows]), w.gain.shape, w.gain, w.shift, eps)
            hidden = _linear(normed.to(x.dtype), w.expand, w.expand_bias)
            stored += [hidden] * store
            active = F.gelu(hidden) if store else torch.ops.aten.gelu_(hidden)
            out.flatten(0, 2)[rows] = _linear(active, w.project, w.project_bias)
        ctx.settings = dilation, eps
        ctx.save_for_backward(*tensors, *stored)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, *rest = ctx.saved_tensors
        w, stored = MixerWeights(*rest[:8]), rest[8:]
        (dilation, eps), aten = ctx.settings, torch.ops.aten
        grad = grad.contiguous().flatten(0, 2)
        mixed = stored.pop(0) if stored else _pixels(_depthwise(x, w, dilation))
        d_mixed = torch.empty_like(mixed) if stored else mixed  # a tile is read, then overwritten
        totals = [w.gain.new_zeros(tensor.shape) for tensor in w[2:]]
        for tile, rows in enumerate(_tiles(mixed, len(w.expand))):
            wide = widen(mixed[rows])
            normed, *moments = torch.native_layer_norm(wide, w.gain.shape, w.gain, w.shift, eps)
            normed = normed.to(x.dtype)
            hidden = stored[tile] if stored else _linear(normed, w.expand, w.expand_bias)
            d_active, *d_project = _linear_backward(grad[rows], F.gelu(hidden), w.project)
            d_hidden = aten.gelu_backward(d_active, hidden, grad_input=d_active)
            d_normed, *d_expand = _linear_backward(d_hidden, normed, w.expand)
            d_mixed[rows], *d_norm = aten.native_layer_norm_backward(
                widen(d_normed), wide, w.gain.shape, *moments, w.gain, w.shift, [True] * 3
            )
            for total, part in zip(totals, (*d_norm, *d_expand, *d_project), strict=True):
                total += part
        d_image = d_mixed.reshape(len(x), *x.shape[2:], -1).permute(0, 3, 1, 2)
        d_x, d_spatial, d_bias = _conv_backward(d_image, x, w.spatial, dilation)
        # The same memory under the usual strides, or DDP warns that it must copy.
        return None, None, None, d_x, d_spatial.flatten().view_as(d_spatial), d_bias, *totals
