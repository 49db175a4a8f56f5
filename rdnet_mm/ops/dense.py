"""Dense connections: each layer reads all the channels so far, and appends its own."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from rdnet_mm.ops.dispatch import fast_mode, is_tracing

Layers = Iterable[Callable[[Tensor], Tensor]]


def grow_reference(x: Tensor, layers: Layers) -> Tensor:
    for layer in layers:
        x = torch.cat([x, layer(x)], dim=1).contiguous(memory_format=torch.channels_last)
    return x


def grow(x: Tensor, layers: Layers, channels: int) -> Tensor:
    """A leaner `grow_reference`. `channels` is the number of channels in the result.

    On a CPU each layer's input is a slice of the result, so keeping it for backward takes no
    memory. On a GPU that is slower, since cuDNN would copy each slice, forward and backward.
    """
    if not x.is_cpu or is_tracing() or not torch.is_grad_enabled() or fast_mode() == 'never':
        return grow_reference(x, layers)
    buffer = x.new_empty(len(x), *x.shape[2:], channels).permute(0, 3, 1, 2)
    x = _Append.apply(buffer, buffer[:, :0], x)
    for layer in layers:
        x = _Append.apply(buffer, x, layer(x))
    return x


class _Append(torch.autograd.Function):
    """Concatenates `new` to `old`, which is already at the start of `buffer`."""

    @staticmethod
    def forward(ctx: Any, buffer: Tensor, old: Tensor, new: Tensor) -> Tensor:
        ctx.start, end = old.shape[1], old.shape[1] + new.shape[1]
        # `.data` skips autograd's in-place check, which is safe: no saved slice has these channels.
        buffer.data[:, ctx.start : end] = new
        return buffer[:, :end].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor]:
        return None, grad[:, : ctx.start], grad[:, ctx.start :]
