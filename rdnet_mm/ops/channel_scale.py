"""The end of RDNet's mixer: channel attention, layer scale and drop path, as one product."""

from functools import reduce
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from rdnet_mm.ops.checking import Example
from rdnet_mm.ops.convs import image_like, pixels
from rdnet_mm.ops.dispatch import FastOp, feature_dtype, is_compiling, no_autocast


class Scales(NamedTuple):
    """The three factors that scale a mixer's output. Each may be None.

    Attributes:
        gate, gate_bias: The 1×1 conv that makes each channel's gate from the channels' means.
        gamma: (C,), the layer scale.
        keep: (N,), drop path's factor for each sample.
    """

    gate: Tensor | None
    gate_bias: Tensor | None
    gamma: Tensor | None
    keep: Tensor | None


def scale_channels_reference(x: Tensor, scales: Scales) -> Tensor:
    """(N, C, H, W) to the same shape."""
    return reduce(torch.mul, _factors(x, scales), x)


def _factors(x: Tensor, scales: Scales) -> list[Tensor]:
    factors = []
    if scales.gate is not None:
        means = x.mean((2, 3), keepdim=True)
        factors.append(F.hardsigmoid(F.conv2d(means, scales.gate, scales.gate_bias)))
    if scales.gamma is not None:
        factors.append(scales.gamma.view(-1, 1, 1))
    if scales.keep is not None:
        factors.append(scales.keep.view(-1, 1, 1, 1))
    return factors


def _torch_form(x: Tensor, scales: Scales) -> Tensor:
    factors, dtype = _factors(x, scales), feature_dtype(x)
    return x * reduce(torch.mul, factors).to(dtype) if factors else x.to(dtype)


class _ScaleChannels(torch.autograd.Function):
    """Takes (N, pixels, C), and computes the gate in float32."""

    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, x: Tensor, *scales: Tensor | None) -> Tensor:
        gate, gate_bias, gamma, keep = scales
        means = logits = None
        if gate is not None and gate_bias is not None:
            means, gate = x.mean(1, dtype=torch.float32), gate.flatten(1).float()
            logits = F.linear(means, gate, gate_bias.float())
        ctx.save_for_backward(x, means, gate, logits, gamma, keep)
        return torch.ops.rdnet_mm.channel_scale(x, logits, gamma, keep, None, dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, means, gate, logits, gamma, keep = ctx.saved_tensors
        # The gradient is usually a slice of a concatenation's, which the kernels read in place.
        if is_compiling() or grad.stride(2) != 1 or grad.stride(0) != x.shape[1] * grad.stride(1):
            grad = grad.contiguous()
        parts = torch.ops.rdnet_mm.channel_scale_gradients(grad, x, logits, gamma, keep)
        d_gamma, d_gate_bias = parts.sum((0, 1))
        d_means = d_gate = None
        if gate is None:
            d_gate_bias = None
        else:
            d_logits = parts[:, :, 1].sum(1)
            d_means, d_gate = d_logits @ gate, (d_logits.T @ means).view(*gate.shape, 1, 1)
        d_x = torch.ops.rdnet_mm.channel_scale(grad, logits, gamma, keep, d_means, x.dtype)
        return None, d_x, d_gate, d_gate_bias, None if gamma is None else d_gamma, None


def _kernel_form(x: Tensor, scales: Scales) -> Tensor:
    rows, dtype = pixels(x).contiguous().view(x.shape[0], -1, x.shape[1]), feature_dtype(x)
    with no_autocast(x):
        return image_like(_ScaleChannels.apply(dtype, rows, *scales), x)


def _variant(x: Tensor, scales: Scales) -> tuple[int, ...]:
    present = scales.gate is not None, scales.gamma is not None, scales.keep is not None
    return int(x.shape[1]), *present


def _example(
    make: Example, channels: int = 104, gate: bool = True, gamma: bool = True, keep: bool = True
) -> tuple[Any, ...]:
    x = make.features(channels)
    scales = Scales(
        make.parameter(channels, channels, 1, 1) if gate else None,
        make.parameter(channels) if gate else None,
        make.parameter(channels) if gamma else None,
        make.normal(len(x)) if keep else None,
    )
    return x, scales


scale_channels = FastOp(
    'scale_channels', scale_channels_reference, _torch_form, _example, _kernel_form, _variant
)
