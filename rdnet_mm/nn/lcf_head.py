"""LCFNet's neck and head. The paper's terms are aggregation, entanglement and sub-networks."""

from collections.abc import Mapping, Sequence
from math import ceil
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rdnet_mm.errors import UserError
from rdnet_mm.nn.arch import resolve_arch
from rdnet_mm.nn.layers import ActFactory, NormFactory, channels_last
from rdnet_mm.nn.residual import BlockStyle, Layers, bottleneck
from rdnet_mm.ops.dispatch import no_autocast, upcast
from rdnet_mm.ops.pooling import adaptive_pool


class LCFNeck(nn.Module):
    """Resizes a backbone's outputs to one size, concatenates them and applies bottleneck blocks.

    Args:
        in_channels: The channels of each backbone output.
        size_index: The output that the others are resized to. With four stages, -2 is stride 16.
        depth: The number of bottlenecks, which the paper calls the entanglement layer. It may be 0.
        channels: The bottlenecks' output channels. The default is the last of `in_channels`.
        block: Fields of `BlockStyle` to change, such as `dict(se=False)`.
    """

    def __init__(
        self,
        in_channels: Sequence[int],
        size_index: int = -2,
        depth: int = 5,
        channels: int | None = None,
        block: Mapping[str, Any] | None = None,
        norm: NormFactory = Layers.norm,
        act: ActFactory = Layers.act,
    ) -> None:
        super().__init__()
        self.in_channels = list(in_channels)
        self.size_index = size_index
        style = resolve_arch(block or {}, {'default': BlockStyle()})
        widths = [sum(in_channels), *[channels or in_channels[-1]] * depth]
        self.out_channels = widths[-1]
        self.entangle, layers = nn.Sequential(), Layers(norm, act)
        for i in range(depth):
            residual = bottleneck(widths[i], widths[i + 1], style, layers, project=i == 0)
            self.entangle.append(residual)

    def forward(self, features: Sequence[Tensor]) -> tuple[Tensor]:
        given = [x.shape[1] if x.ndim == 4 else 'pooled' for x in features]
        if given != self.in_channels:
            raise UserError(
                f'The neck has in_channels={self.in_channels}, but the backbone gives {given}. '
                "Match them, and have the backbone's `out_indices` return feature maps."
            )
        size = features[self.size_index].shape[2:]
        joined = torch.cat([_resize(x, size) for x in features], dim=1)
        return (self.entangle(channels_last(joined)).contiguous(),)


def _resize(x: Tensor, size: Sequence[int]) -> Tensor:
    if x.shape[2:] == size:
        return x
    if x.shape[2] >= size[0] and x.shape[3] >= size[1]:
        return adaptive_pool(x, size)
    return F.interpolate(x, size, mode='bilinear', align_corners=False)


class StackedLinear(nn.Module):
    """`count` independent linear layers: (B, count, in_features) to (B, count, out_features)."""

    def __init__(self, count: int, in_features: int, out_features: int, bias: bool = False) -> None:
        super().__init__()
        self.count = count
        bound = in_features**-0.5
        self.weight = nn.Parameter(torch.empty(count * out_features, in_features))
        self.bias = nn.Parameter(torch.zeros(count * out_features)) if bias else None
        nn.init.uniform_(self.weight, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        out = (x.transpose(0, 1) @ self.weight.unflatten(0, (self.count, -1)).mT).transpose(0, 1)
        return out if self.bias is None else out + self.bias.view(self.count, -1)


class SubNetworks(nn.Module):
    """`num_subnets` light classifiers on one feature map, run as a single batch.

    Each is: channel shuffle, a grouped 1×1 conv, channel attention, bilinear pooling, a grouped
    linear layer, and the classifier.

    Args:
        width, groups: The 1×1 conv's output channels and groups (the paper's "cardinality").
        bilinear: Use bilinear pooling. If False, the classifier follows global average pooling.
        embed_channels, embed_groups: The same for the linear layer after bilinear pooling.
    """

    triangle: Tensor

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        num_subnets: int = 3,
        width: int = 192,
        groups: int = 4,
        shuffle: bool = True,
        attention: bool = True,
        bilinear: bool = True,
        embed_channels: int = 1024,
        embed_groups: int = 16,
        norm: NormFactory = Layers.norm,
        act: ActFactory = Layers.act,
    ) -> None:
        super().__init__()
        if num_subnets < 1:
            raise UserError(f'num_subnets={num_subnets} must be at least 1.')
        _check_divides('groups', groups, in_channels=in_channels, width=width)
        self.count, self.groups, self.shuffle = num_subnets, groups, shuffle
        self.reduce = Layers(norm, act).conv(in_channels, num_subnets * width, groups=groups)
        hidden = max(width // 8, 1)
        self.attention = None
        if attention:
            self.attention = nn.Sequential(
                StackedLinear(num_subnets, width, hidden),
                nn.ReLU(),
                StackedLinear(num_subnets, hidden, width),
            )
        self.embed = None
        if bilinear:
            _check_divides('embed_groups', embed_groups, embed_channels=embed_channels)
            rows, columns = torch.triu_indices(width, width)
            self.register_buffer('triangle', rows * width + columns, persistent=False)
            self.embed = StackedLinear(
                num_subnets * embed_groups,
                ceil(len(rows) / embed_groups),
                embed_channels // embed_groups,
            )
            self.embed_norm = norm(num_subnets * embed_channels)
        features = embed_channels if bilinear else width
        self.fc = StackedLinear(num_subnets, features, num_classes, bias=True)

    def features(self, x: Tensor) -> Tensor:
        """(B, C, H, W) to each sub-network's features before its classifier, (B, n, D)."""
        if self.shuffle:
            x = x.unflatten(1, (self.groups, -1)).transpose(1, 2).flatten(1, 2)
        # One grouped conv serves all: its channels run over (group, sub-network, channel).
        x = self.reduce(x).flatten(2).unflatten(1, (self.groups, self.count, -1))
        x = x.transpose(1, 2).flatten(2, 3)  # (B, n, width, H × W)
        if self.attention is not None:
            x = x * (self.attention(x.mean(3)) + self.attention(x.amax(3))).sigmoid()[..., None]
        if self.embed is None:
            return x.mean(3)
        pairs = self._bilinear_pool(x)
        span = self.embed.weight.shape[1]
        pairs = F.pad(pairs, (0, span * self.embed.count // self.count - pairs.shape[2]))
        embedded = self.embed(pairs.reshape(-1, self.embed.count, span)).flatten(1)
        return self.embed_norm(embedded[..., None, None]).flatten(1).unflatten(1, (self.count, -1))

    def _bilinear_pool(self, x: Tensor) -> Tensor:
        with no_autocast(x):  # the sums overflow float16
            x = upcast(x)
            return F.normalize((x @ x.mT).flatten(2).index_select(2, self.triangle), dim=2)

    def forward(self, x: Tensor) -> Tensor:
        """(B, C, H, W) to each sub-network's logits, (B, n, classes)."""
        return self.fc(self.features(x))


def _check_divides(name: str, groups: int, **widths: int) -> None:
    for what, width in widths.items():
        if groups < 1 or width % groups:
            raise UserError(f'{name}={groups} must divide {what}={width}. Change either.')
