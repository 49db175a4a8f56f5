"""The body of RDNet's mixer: depthwise conv → LayerNorm → 1×1 conv → GELU → 1×1 conv."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from rdnet_mm.ops.convs import depthwise, depthwise_backward, pixels, pointwise, pointwise_backward
from rdnet_mm.ops.dispatch import autocast_dtype, is_tracing, no_autocast, widen

# Hidden values alive at once: what a CPU's cache holds, and what keeps a GPU busy.
CPU_TILE = 2**21
GPU_TILE = 2**26
#: A hidden tensor is stored only if it has at most this many values and is slow to compute again.
MOST_STORED = 5 * 2**20
SLOW_FROM_CHANNELS = 256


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
    x = depthwise(x, w.spatial, w.spatial_bias, dilation).permute(0, 2, 3, 1)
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
        return _Mix.apply(dilation, eps, store, x, *w).permute(0, 3, 1, 2)


def _mixed(x: Tensor, w: MixerWeights, dilation: int) -> Tensor:
    return pixels(depthwise(x.to(w.spatial.dtype), w.spatial, w.spatial_bias, dilation))


def _tiles(mixed: Tensor, hidden: int) -> Iterator[slice]:
    count = -(-len(mixed) * hidden // (CPU_TILE if mixed.is_cpu else GPU_TILE))
    rows = -(-len(mixed) // count)
    return (slice(top, top + rows) for top in range(0, len(mixed), rows))


class _Mix(torch.autograd.Function):
    """Returns (N, H, W, C_out), in the convs' dtype. `x` is saved as it came, and so is shared."""

    @staticmethod
    def forward(ctx: Any, dilation: int, eps: float, store: bool, *tensors: Tensor) -> Tensor:
        x, w = tensors[0], MixerWeights(*tensors[1:])
        mixed = _mixed(x, w, dilation)
        out, stored = mixed.new_empty(len(x), *x.shape[2:], len(w.project)), [mixed] * store
        for rows in _tiles(mixed, len(w.expand)):
            normed = F.layer_norm(widen(mixed[rows]), w.gain.shape, w.gain, w.shift, eps)
            hidden = pointwise(normed.to(mixed.dtype), w.expand, w.expand_bias)
            stored += [hidden] * store
            active = F.gelu(hidden) if store else torch.ops.aten.gelu_(hidden)
            out.flatten(0, 2)[rows] = pointwise(active, w.project, w.project_bias)
        ctx.settings = dilation, eps
        ctx.save_for_backward(*tensors, *stored)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, *rest = ctx.saved_tensors
        w, stored = MixerWeights(*rest[:8]), rest[8:]
        dilation, eps = ctx.settings
        grad = grad.contiguous().flatten(0, 2)
        mixed = stored.pop(0) if stored else _mixed(x, w, dilation)
        d_mixed = torch.empty_like(mixed) if stored else mixed  # a tile is read, then overwritten
        totals: list[Tensor] = []
        for rows in _tiles(mixed, len(w.expand)):
            hidden = stored.pop(0) if stored else None
            d_mixed[rows], *parts = _tile_backward(grad[rows], mixed[rows], hidden, w, eps)
            totals = list(map(Tensor.add_, totals, parts) if totals else map(widen, parts))
        d_image = d_mixed.reshape(len(x), *x.shape[2:], -1).permute(0, 3, 1, 2)
        d_x, *d_spatial = depthwise_backward(d_image, x.to(mixed.dtype), w.spatial, dilation)
        # The same memory under the usual strides, or DDP warns that it must copy.
        return None, None, None, d_x, *(d.flatten().view_as(d) for d in (*d_spatial, *totals))


def _tile_backward(
    grad: Tensor, mixed: Tensor, hidden: Tensor | None, w: MixerWeights, eps: float
) -> tuple[Tensor, ...]:
    """The gradients of `mixed`, and of each weight after the depthwise conv's."""
    aten, wide = torch.ops.aten, widen(mixed)
    normed, *moments = torch.native_layer_norm(wide, w.gain.shape, w.gain, w.shift, eps)
    normed = normed.to(mixed.dtype)
    if hidden is None:
        hidden = pointwise(normed, w.expand, w.expand_bias)
    d_active, *d_project = pointwise_backward(grad, F.gelu(hidden), w.project)
    d_hidden = aten.gelu_backward(d_active, hidden, grad_input=d_active)
    d_normed, *d_expand = pointwise_backward(d_hidden, normed, w.expand)
    d_norm = aten.native_layer_norm_backward(
        widen(d_normed), wide, w.gain.shape, *moments, w.gain, w.shift, [True] * 3
    )
    return *d_norm, *d_expand, *d_project
