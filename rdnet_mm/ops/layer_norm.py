"""LayerNorm over the channels of a map. Under bfloat16 autocast its result stays in bfloat16."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from rdnet_mm.ops.checking import Example
from rdnet_mm.ops.convs import image_like, pixels
from rdnet_mm.ops.dispatch import FastOp, feature_dtype, no_autocast


def layer_norm_reference(x: Tensor, gain: Tensor, shift: Tensor, eps: float) -> Tensor:
    """(N, C, H, W) to the same shape. Nothing is copied if the channels come last in memory."""
    return F.layer_norm(x.permute(0, 2, 3, 1), gain.shape, gain, shift, eps).permute(0, 3, 1, 2)


def _torch_form(x: Tensor, gain: Tensor, shift: Tensor, eps: float) -> Tensor:
    if not x.is_cuda:
        return layer_norm_reference(x, gain, shift, eps)
    # CUDA's autocast would upcast the whole map. The statistics are in float32 either way.
    dtype = feature_dtype(x)
    with no_autocast(x):
        return layer_norm_reference(x.to(dtype), gain.to(dtype), shift.to(dtype), eps)


class _LayerNorm(torch.autograd.Function):
    """Normalises the rows of a matrix, and keeps only its input for backward."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gain: Tensor, shift: Tensor, eps: float, dtype: torch.dtype
    ) -> Tensor:
        ctx.eps = eps
        ctx.save_for_backward(x, gain)
        return torch.ops.rdnet_mm.layer_norm(x, None, gain, shift, eps, dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gain = ctx.saved_tensors
        d_x, parts = torch.ops.rdnet_mm.layer_norm_backward(
            grad.contiguous(), x, None, gain, ctx.eps
        )
        d_gain, d_shift, _ = parts.sum(0)
        return d_x, d_gain, d_shift, None, None


def _kernel_form(x: Tensor, gain: Tensor, shift: Tensor, eps: float) -> Tensor:
    rows = _LayerNorm.apply(pixels(x).contiguous(), gain, shift, eps, feature_dtype(x))
    return image_like(rows, x)


def _example(make: Example, channels: int = 232) -> tuple[Any, ...]:
    return make.features(channels), make.parameter(channels), make.parameter(channels), 1e-6


def _variant(x: Tensor, gain: Tensor, *_: Any) -> tuple[int, ...]:
    return (len(gain),)


layer_norm = FastOp(
    'layer_norm', layer_norm_reference, _torch_form, _example, _kernel_form, _variant
)
