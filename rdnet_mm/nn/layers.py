"""Small layers that the networks share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rdnet_mm.ops.winograd import conv3x3

NormFactory = Callable[[int], nn.Module]
ActFactory = Callable[[], nn.Module]


class LayerNorm2d(nn.LayerNorm):
    """LayerNorm over the channels of (N, C, H, W). It copies nothing when they come last."""

    def __init__(self, channels: int, eps: float = 1e-6) -> None:
        super().__init__(channels, eps)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class FastConv2d(nn.Conv2d):
    """`nn.Conv2d`, which on a CPU takes a quicker way for wide 3×3 convs.

    Args:
        channels_last: Switch to that layout, which is faster. Use it only where the layers that
            follow are torch's own. Otherwise a contiguous input gives a contiguous output.
    """

    def __init__(self, *args: Any, channels_last: bool = False, **options: Any) -> None:
        super().__init__(*args, **options)
        self.channels_last = channels_last

    def forward(self, x: Tensor) -> Tensor:
        if self.channels_last:
            x = channels_last(x)
        plain = self.stride == self.padding == self.dilation == (1, 1) and self.groups == 1
        if plain and self.kernel_size == (3, 3) and self.padding_mode == 'zeros':
            return conv3x3(x, self.weight, self.bias)
        return super().forward(x)


class DropPath(nn.Module):
    """Stochastic depth: in training, zero whole samples and scale up the rest."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or not self.rate:
            return x
        keep = 1 - self.rate
        return x * x.new_empty(x.shape[0], 1, 1, 1).bernoulli_(keep).div_(keep)

    def extra_repr(self) -> str:
        return f'rate={self.rate:.3g}'


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)
