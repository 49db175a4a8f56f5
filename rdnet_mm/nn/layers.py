"""Small layers that the networks share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as _module

from rdnet_mm.ops.group_norm import group_norm
from rdnet_mm.ops.layer_norm import layer_norm
from rdnet_mm.ops.winograd import conv3x3

NormFactory = Callable[[int], nn.Module]
ActFactory = Callable[[], nn.Module]


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether a fused op may use `module`'s parameters in place of calling it as a `kind`.

    It may not if the call would do more: Grad-CAM and pruning add hooks, a parametrization or
    an adapter changes the class, and some libraries replace `forward`.
    """
    return (
        type(module) is kind
        and 'forward' not in module.__dict__
        and not (module._forward_hooks or module._forward_pre_hooks)
        and not (module._backward_hooks or module._backward_pre_hooks)
        and not (_module._global_forward_hooks or _module._global_forward_pre_hooks)
        and not (_module._global_backward_hooks or _module._global_backward_pre_hooks)
    )


class LayerNorm2d(nn.LayerNorm):
    """LayerNorm over the channels of (N, C, H, W). It copies nothing when they come last."""

    def __init__(self, channels: int, eps: float = 1e-6) -> None:
        super().__init__(channels, eps)

    def forward(self, x: Tensor) -> Tensor:
        return layer_norm(x, self.weight, self.bias, self.eps)


class GroupNorm2d(nn.GroupNorm):
    """`nn.GroupNorm` for (N, C, H, W), which on a GPU stays fast with few groups."""

    def forward(self, x: Tensor) -> Tensor:
        return group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


class FastConv2d(nn.Conv2d):
    """`nn.Conv2d`, which on a CPU uses Winograd's algorithm for wide 3×3 convs.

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
        factors = self.draw(x)
        return x if factors is None else x * factors.to(x.dtype).view(-1, 1, 1, 1)

    def draw(self, x: Tensor) -> Tensor | None:
        """A factor for each sample of `x`, in at least float32, or None if nothing is dropped."""
        if not self.training or not self.rate:
            return None
        keep, dtype = 1 - self.rate, torch.promote_types(x.dtype, torch.float32)
        return x.new_empty(x.shape[0], dtype=dtype).bernoulli_(keep).div_(keep)

    def extra_repr(self) -> str:
        return f'rate={self.rate:.3g}'


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)
