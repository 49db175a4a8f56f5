"""The body of RDNet's mixer: depthwise conv → LayerNorm → 1×1 conv → GELU → 1×1 conv."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from rdnet_mm.ops import convs
from rdnet_mm.ops.checking import Example
from rdnet_mm.ops.dispatch import HALF, FastOp, compute_dtype, is_tracing, no_autocast, upcast
from rdnet_mm.ops.layer_norm import layer_norm_reference

#: A CPU computes this many hidden activations at a time, so that they stay in its cache.
CPU_TILE = 2**21
#: Inference takes at least this many pixels at once, since oneDNN repacks a weight for each call.
INFERENCE_ROWS = 4096
#: A mixer with fewer channels recomputes its hidden tensor in backward, which is cheap. These
#: are the mixers of the large early maps, where most of the memory would go.
STORE_FROM_CHANNELS = 256
#: A CPU also recomputes a hidden tensor that has more values than this.
MOST_STORED = 5 * 2**20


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
    x = convs.depthwise(x, w.spatial, w.spatial_bias, dilation)
    x = layer_norm_reference(x, w.gain, w.shift, eps)
    return F.conv2d(F.gelu(F.conv2d(x, w.expand, w.expand_bias)), w.project, w.project_bias)


def _torch_form(x: Tensor, w: MixerWeights, dilation: int, eps: float) -> Tensor:
    """The reference keeps 11 times the size of `x` for backward.

    On a CPU this works on a run of pixels at a time, and for a large map keeps only `x`. On a GPU,
    where recomputing costs more, it also keeps the inputs of the norm and of GELU.
    """
    if is_tracing():
        return mix_reference(x, w, dilation, eps)
    cast = MixerWeights(*(tensor.to(compute_dtype(x)) for tensor in w))
    store = True
    if x.is_cpu:  # a CPU's half-precision LayerNorm loses precision in the weight gradients
        cast = cast._replace(gain=upcast(w.gain), shift=upcast(w.shift))
        hidden_values = x.numel() // x.shape[1] * len(w.expand)
        store = x.shape[1] >= STORE_FROM_CHANNELS and hidden_values <= MOST_STORED
    with no_autocast(x):
        if not torch.is_grad_enabled():
            return _infer(x, cast, dilation, eps)
        return _TiledMix.apply(dilation, eps, store, x, *cast).permute(0, 3, 1, 2)


def _mixed(x: Tensor, w: MixerWeights, dilation: int) -> Tensor:
    return convs.pixels(convs.depthwise(x.to(w.spatial.dtype), w.spatial, w.spatial_bias, dilation))


def _expanded(mixed: Tensor, w: MixerWeights, eps: float) -> Tensor:
    normed = F.layer_norm(mixed.to(w.gain.dtype), w.gain.shape, w.gain, w.shift, eps)
    return convs.pointwise(normed.to(mixed.dtype), w.expand, w.expand_bias)


def _infer(x: Tensor, w: MixerWeights, dilation: int, eps: float) -> Tensor:
    mixed = _mixed(x, w, dilation)
    parts = [
        convs.pointwise(
            torch.ops.aten.gelu_(_expanded(mixed[rows], w, eps)), w.project, w.project_bias
        )
        for rows in _tiles(mixed, min(len(w.expand), CPU_TILE // INFERENCE_ROWS))
    ]
    return convs.image_like(torch.cat(parts) if len(parts) > 1 else parts[0].contiguous(), x)


def _tiles(mixed: Tensor, hidden: int) -> Iterator[slice]:
    count = max(-(-len(mixed) * hidden // CPU_TILE), 1) if mixed.is_cpu else 1
    rows = -(-len(mixed) // count)
    return (slice(top, top + rows) for top in range(0, len(mixed), rows))


class _TiledMix(torch.autograd.Function):
    """Returns (N, H, W, C_out), in the convs' dtype. `x` is saved without making a copy."""

    @staticmethod
    def forward(ctx: Any, dilation: int, eps: float, store: bool, *tensors: Tensor) -> Tensor:
        x, w = tensors[0], MixerWeights(*tensors[1:])
        mixed = _mixed(x, w, dilation)
        out = mixed.new_empty(len(x), *x.shape[2:], len(w.project))
        stored = [mixed] if store else []
        for rows in _tiles(mixed, len(w.expand)):
            hidden = _expanded(mixed[rows], w, eps)
            if store:
                stored.append(hidden)
            active = F.gelu(hidden) if store else torch.ops.aten.gelu_(hidden)
            out.flatten(0, 2)[rows] = convs.pointwise(active, w.project, w.project_bias)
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
            totals = list(map(Tensor.add_, totals, parts) if totals else map(upcast, parts))
        d_image = convs.image_like(d_mixed.contiguous(), x)
        d_x, *d_spatial = convs.depthwise_backward(d_image, x.to(mixed.dtype), w.spatial, dilation)
        # View each gradient with the default strides, or DDP warns that it has to copy it.
        return None, None, None, d_x, *(d.flatten().view_as(d) for d in (*d_spatial, *totals))


def _tile_backward(
    grad: Tensor, mixed: Tensor, hidden: Tensor | None, w: MixerWeights, eps: float
) -> tuple[Tensor, ...]:
    """The gradients of `mixed`, and of each weight after the depthwise conv's."""
    aten, wide = torch.ops.aten, mixed.to(w.gain.dtype)
    normed, *moments = torch.native_layer_norm(wide, w.gain.shape, w.gain, w.shift, eps)
    normed = normed.to(mixed.dtype)
    if hidden is None:
        hidden = convs.pointwise(normed, w.expand, w.expand_bias)
    d_active, *d_project = convs.pointwise_backward(grad, F.gelu(hidden), w.project)
    d_hidden = aten.gelu_backward(d_active, hidden, grad_input=d_active)
    d_normed, *d_expand = convs.pointwise_backward(d_hidden, normed, w.expand)
    d_norm = aten.native_layer_norm_backward(
        d_normed.to(wide.dtype), wide, w.gain.shape, *moments, w.gain, w.shift, [True] * 3
    )
    return *d_norm, *d_expand, *d_project


def _kernel_form(x: Tensor, w: MixerWeights, dilation: int, eps: float) -> Tensor:
    cast = x.to(compute_dtype(x)).contiguous(memory_format=torch.channels_last)
    with no_autocast(x):
        return convs.image_like(_FusedMix.apply(dilation, eps, cast, *w), x)


def _cast_all(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Contiguous copies in `dtype`, made in one launch."""
    copies = [tensor.new_empty(tensor.shape, dtype=dtype) for tensor in tensors]
    torch._foreach_copy_(copies, tensors)
    return copies


class _FusedMix(torch.autograd.Function):
    """Returns (N·H·W, C_out). Each conv's bias is added by the kernel that follows the conv."""

    @staticmethod
    def forward(ctx: Any, dilation: int, eps: float, x: Tensor, *weights: Tensor) -> Tensor:
        w, kernels = MixerWeights(*weights), torch.ops.rdnet_mm
        matrices = [w.spatial, w.expand.flatten(1), w.project.flatten(1)]
        spatial, expand, project = _cast_all(matrices, x.dtype)
        mixed = convs.pixels(convs.depthwise(x, spatial, None, dilation)).contiguous()
        hidden = kernels.layer_norm(mixed, w.spatial_bias, w.gain, w.shift, eps, x.dtype) @ expand.T
        ctx.dilation, ctx.eps = dilation, eps
        stored = hidden if x.shape[1] >= STORE_FROM_CHANNELS else None
        ctx.save_for_backward(x, mixed, stored, spatial, expand, project, *weights)
        return kernels.gelu_linear(hidden, w.expand_bias, project, w.project_bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, mixed, hidden, spatial, expand, project, *weights = ctx.saved_tensors
        w, kernels, grad = MixerWeights(*weights), torch.ops.rdnet_mm, grad.contiguous()
        norm = mixed, w.spatial_bias, w.gain
        normed = kernels.layer_norm(*norm, w.shift, ctx.eps, x.dtype)
        if hidden is None:
            hidden = normed @ expand.T
        d_hidden, parts = kernels.gelu_linear_backward(grad, hidden, w.expand_bias, project)
        d_project, d_expand, d_normed = parts.sum(0), d_hidden.T @ normed, d_hidden @ expand
        del hidden, d_hidden  # the two largest tensors
        d_mixed, parts = kernels.layer_norm_backward(d_normed, *norm, ctx.eps)
        d_gain, d_shift, d_spatial_bias = parts.sum(0)
        d_x, d_spatial, _ = convs.depthwise_backward(
            convs.image_like(d_mixed, x), x, spatial, ctx.dilation, bias=False
        )
        d_spatial, d_expand = _cast_all([d_spatial.flatten(), d_expand], w.spatial.dtype)
        gradients = MixerWeights(
            spatial=d_spatial.view_as(w.spatial),
            spatial_bias=d_spatial_bias,
            gain=d_gain,
            shift=d_shift,
            expand=d_expand.view_as(w.expand),
            expand_bias=d_project[-1],
            project=d_project[:-1].view_as(w.project),
            project_bias=grad.sum(0, dtype=torch.float32),
        )
        return None, None, d_x, *gradients


def _example(
    make: Example, channels: int = 232, hidden: int = 928, growth: int = 104
) -> tuple[Any, ...]:
    shapes = (channels, 1, 7, 7), (channels,), (hidden, channels, 1, 1), (growth, hidden, 1, 1)
    weights = (make.parameter(*size) for shape in shapes for size in (shape, shape[:1]))
    return make.features(channels), MixerWeights(*weights), 1, 1e-6


def _variant(x: Tensor, w: MixerWeights, *_: Any) -> tuple[int, ...]:
    return len(w.gain), len(w.expand), len(w.project)


mix = FastOp('mix', mix_reference, _torch_form, _example, _kernel_form, _variant, dtypes=HALF)
