"""A random network as an mmpretrain backbone."""

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.model import BaseModule
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from projects.randnet.spaces import BLOCKS, SHORTCUTS, STEM_KERNEL_SIZE, Arch, Layer
from rdnet_mm.errors import UserError
from rdnet_mm.nn.backbone import drop_path_rates
from rdnet_mm.nn.layers import DropPath, LayerNorm2d, channels_last

_NORMS = {'BatchNorm': nn.BatchNorm2d, 'LayerNorm': LayerNorm2d}


class Block(nn.Module):
    """Two convs, whose output is added to the block's input or concatenated with it."""

    def __init__(self, arch: Arch, index: int, drop_path_rate: float) -> None:
        super().__init__()
        channels, layer = arch.channels_after(index), arch.layers[index]
        inner, norm, act = layer.inner_channels, _NORMS[layer.norm], getattr(nn, layer.activation)
        first = _conv(channels, inner, layer.kernel_size)
        second = _conv(inner, arch.channels, layer.kernel_size)
        if arch.block == 'pre_norm':
            self.body = nn.Sequential(norm(channels), act(), first, norm(inner), act(), second)
        else:
            self.body = nn.Sequential(first, norm(inner), act(), second, norm(arch.channels))
        self.drop_path = DropPath(drop_path_rate)
        self.concatenates = arch.shortcut == 'concat'
        self.act = act() if arch.block == 'post_norm' else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        new = self.drop_path(self.body(x))
        return self.act(torch.cat([x, new], dim=1) if self.concatenates else x + new)


@MODELS.register_module()
class RandNet(BaseModule):
    """A stem of stride 2, and one stage of blocks. The arguments are the fields of `Arch`.

    It maps (N, 3, H, W) images to a tuple of one (N, out_channels, H / 2, W / 2) tensor.
    """

    def __init__(
        self,
        shortcut: str,
        block: str,
        channels: int,
        layers: Sequence[Sequence[Any]],
        drop_path_rate: float = 0.0,
        init_cfg: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(init_cfg)
        for name, value, known in ('shortcut', shortcut, SHORTCUTS), ('block', block, BLOCKS):
            if value not in known:
                raise UserError(f'{name}={value!r} is unknown. Use one of {", ".join(known)}.')
        arch = Arch(shortcut, block, channels, tuple(map(Layer._make, layers)))
        self.stem = nn.Sequential(_conv(3, channels, STEM_KERNEL_SIZE, stride=2))
        rates = drop_path_rates(drop_path_rate, len(layers))
        self.blocks = nn.Sequential(*(Block(arch, *numbered) for numbered in enumerate(rates)))
        # Pre-norm blocks normalise the stem's output themselves, and leave their own as it is.
        if block == 'pre_norm':
            self.blocks.extend([nn.BatchNorm2d(arch.out_channels), nn.ReLU()])
        else:
            self.stem.extend([nn.BatchNorm2d(channels), nn.ReLU()])

    def forward(self, x: Tensor) -> tuple[Tensor]:
        return (self.blocks(self.stem(channels_last(x))),)


def _conv(channels: int, width: int, kernel_size: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(channels, width, kernel_size, stride, kernel_size // 2, bias=False)
