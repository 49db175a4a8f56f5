"""3×3 conv → ReLU → 1×1 conv, for a loss that touches only a few of its positions."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from rdnet_mm.ops.dispatch import autocast_dtype, no_autocast
from rdnet_mm.ops.winograd import conv3x3

Pair = tuple[Tensor, Tensor]


def sparse_head_reference(x: Tensor, hidden: Pair, output: Pair) -> Tensor:
    """(N, C, H, W) to (N, C_out, H, W). Each pair is a conv's weight and bias."""
    return F.conv2d(conv3x3(x, *hidden).relu_(), *output)


def sparse_head(x: Tensor, hidden: Pair, output: Pair, most: int) -> Tensor:
    """`sparse_head_reference`, given that at most `most` positions will get a gradient.

    It keeps nothing of its own for backward, and there it convolves at those positions alone.
    """
    dtype = autocast_dtype(x) or x.dtype
    with no_autocast(x):
        return _SparseHead.apply(most, *(tensor.to(dtype) for tensor in (x, *hidden, *output)))


class _SparseHead(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, most: int, *tensors: Tensor) -> Tensor:
        x, w1, b1, w2, b2 = tensors
        ctx.most = most
        ctx.save_for_backward(x, w1, b1, w2)
        x = x.contiguous(memory_format=torch.channels_last)
        return sparse_head_reference(x, (w1, b1), (w2, b2)).contiguous()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, w1, b1, w2 = ctx.saved_tensors
        _, channels, height, width = x.shape
        # A fixed number of positions, since asking how many are not zero would stall a GPU.
        strength = grad.abs().amax(dim=1).flatten()
        places = strength.topk(min(ctx.most, len(strength)), sorted=False).indices
        image, row, column = places // (height * width), places // width % height, places % width
        steps = torch.arange(9, device=x.device)
        rows, columns = row[:, None] + steps // 3 - 1, column[:, None] + steps % 3 - 1
        inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        patches = x[image[:, None], :, rows % height, columns % width] * inside[..., None]
        patches, taps = patches.flatten(1), w1.permute(0, 2, 3, 1).flatten(1)

        d_out, active = grad[image, :, row, column], F.linear(patches, taps, b1).relu_()
        d_hidden = (d_out @ w2.flatten(1)) * (active > 0)
        d_patches = (d_hidden @ taps).view(-1, 9, channels) * inside[..., None]
        d_x = torch.zeros_like(x)
        for tap in range(9):  # within a tap no two positions meet, so the sum has a fixed order
            d_x[image, :, rows[:, tap] % height, columns[:, tap] % width] += d_patches[:, tap]
        d_w1 = (d_hidden.T @ patches).view(-1, 3, 3, channels).permute(0, 3, 1, 2)
        return None, d_x, d_w1, d_hidden.sum(0), (d_out.T @ active).view_as(w2), d_out.sum(0)
