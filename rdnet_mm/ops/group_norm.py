"""GroupNorm with a few large groups, for which CUDA's own kernel leaves most of a GPU idle."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from rdnet_mm.ops.checking import Example
from rdnet_mm.ops.dispatch import FastOp, is_tracing, no_autocast, upcast

#: CUDA gives each group of each image one thread block. Fewer than this cannot fill a GPU.
ENOUGH_GROUPS = 128


def group_norm_reference(x: Tensor, groups: int, gain: Tensor, shift: Tensor, eps: float) -> Tensor:
    """(N, C, H, W) to a contiguous tensor of the same shape."""
    # On a CPU, GroupNorm rounds ten times worse when the channels come last.
    return F.group_norm(x.contiguous(), groups, gain, shift, eps)


def _torch_form(x: Tensor, groups: int, gain: Tensor, shift: Tensor, eps: float) -> Tensor:
    if not x.is_cuda or is_tracing() or len(x) * groups >= ENOUGH_GROUPS:
        return group_norm_reference(x, groups, gain, shift, eps)
    with no_autocast(x):
        return _GroupNorm.apply(x, groups, upcast(gain), upcast(shift), eps)


def _contiguous_like(x: Tensor, like: Tensor) -> Tensor:
    return x.to(like.dtype, memory_format=torch.contiguous_format).contiguous()


class _GroupNorm(torch.autograd.Function):
    """Works in float32, returns the dtype of `x`, and saves `x` for backward without a copy."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, groups: int, gain: Tensor, shift: Tensor, eps: float
    ) -> Tensor:
        grouped = _contiguous_like(x, gain).view(len(x), groups, len(gain) // groups, -1)
        variance, mean = torch.var_mean(grouped, dim=(2, 3), correction=0, keepdim=True)
        inverse_std = variance.add_(eps).rsqrt_()
        scale = inverse_std * gain.view(groups, -1, 1)
        offset = torch.addcmul(shift.view(groups, -1, 1), mean, scale, value=-1)
        out = x.new_empty(x.shape)
        torch.addcmul(offset, grouped, scale, out=out.view_as(grouped))
        ctx.save_for_backward(x, mean.flatten(1), inverse_std.flatten(1), gain)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, mean, inverse_std, gain = ctx.saved_tensors
        sizes = *x.shape[:2], x.shape[2:].numel(), mean.shape[1]
        grad, plain_x = (_contiguous_like(tensor, gain) for tensor in (grad, x))
        d_x, d_gain, d_shift = torch.ops.aten.native_group_norm_backward(
            grad, plain_x, mean, inverse_std, gain, *sizes, [True] * 3
        )
        return torch.empty_like(x).copy_(d_x), None, d_gain, d_shift, None


def _example(make: Example) -> tuple[Any, ...]:
    return make.features(256), 1, make.parameter(256), make.parameter(256), 1e-5


group_norm = FastOp('group_norm', group_norm_reference, _torch_form, _example)
