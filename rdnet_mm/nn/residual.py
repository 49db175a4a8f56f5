"""The residual blocks of LCFNet's backbones and neck."""

from collections import OrderedDict
from dataclasses import dataclass

from torch import Tensor, nn

from rdnet_mm.errors import UserError
from rdnet_mm.nn.layers import ActFactory, DropPath, FastConv2d, NormFactory


@dataclass(frozen=True, kw_only=True)
class BlockStyle:
    """The design options of a bottleneck block.

    Attributes:
        inner_ratio: The 3×3 conv's width, as a fraction of the block's output channels.
        groups: The 3×3 conv's groups. If `group_width` is set, it gives the channels per group.
        se: Whether squeeze-and-excitation (SE) follows the 3×3 conv.
        se_ratio: SE's hidden width, as a fraction of the 3×3 conv's width. With `se_of_input` it
            is a fraction of the block's input channels, as in RegNet.
        resnet_d: ResNet-D's changes: a shortcut pools before it projects, and a stem is 3 convs.
    """

    inner_ratio: float = 0.25
    groups: int = 1
    group_width: int | None = None
    se: bool = True
    se_ratio: float = 0.125
    se_of_input: bool = False
    resnet_d: bool = True


@dataclass(frozen=True)
class Layers:
    """Builds convs with the chosen norm and activation."""

    norm: NormFactory = nn.BatchNorm2d
    act: ActFactory = lambda: nn.ReLU(inplace=True)

    def conv(
        self,
        in_channels: int,
        channels: int,
        size: int = 1,
        stride: int = 1,
        dilation: int = 1,
        groups: int = 1,
        act: bool = True,
    ) -> nn.Sequential:
        if in_channels % groups or channels % groups:
            raise UserError(
                f'{groups} groups do not divide a conv from {in_channels} to {channels} channels. '
                'Change the width or the number of groups.'
            )
        padding = size // 2 * dilation
        conv = FastConv2d(
            in_channels, channels, size, stride, padding, dilation, groups, bias=False
        )
        nn.init.kaiming_normal_(conv.weight, mode='fan_out', nonlinearity='relu')
        layer = nn.Sequential(OrderedDict(conv=conv, norm=self.norm(channels)))
        if act:
            layer.act = self.act()
        return layer


class SqueezeExcite(nn.Module):
    def __init__(self, channels: int, hidden: int, act: nn.Module) -> None:
        super().__init__()
        self.squeeze = nn.Conv2d(channels, hidden, 1)
        self.act = act
        self.excite = nn.Conv2d(hidden, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.excite(self.act(self.squeeze(x.mean((2, 3), keepdim=True)))).sigmoid()


class Residual(nn.Module):
    """act(shortcut(x) + branch(x)). The branch's last norm starts at zero, and so adds nothing."""

    def __init__(
        self, branch: nn.Sequential, shortcut: nn.Module, act: nn.Module, drop_path_rate: float
    ) -> None:
        super().__init__()
        self.branch = branch
        self.drop_path = DropPath(drop_path_rate)
        self.shortcut = shortcut
        self.act = act
        scale = next(branch[-1].get_submodule('norm').parameters(), None)
        if scale is not None:  # a norm with `affine=False` has none
            nn.init.zeros_(scale)

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.drop_path(self.branch(x)) + self.shortcut(x))


def bottleneck(
    in_channels: int,
    channels: int,
    style: BlockStyle,
    layers: Layers,
    *,
    project: bool = False,
    stride: int = 1,
    dilation: int = 1,
    drop_path_rate: float = 0.0,
) -> Residual:
    inner = int(channels * style.inner_ratio)
    groups = max(inner // style.group_width, 1) if style.group_width else style.groups
    branch = nn.Sequential()
    branch.reduce = layers.conv(in_channels, inner)
    branch.mix = layers.conv(inner, inner, 3, stride, dilation, groups)
    if style.se:
        hidden = round((in_channels if style.se_of_input else inner) * style.se_ratio)
        branch.se = SqueezeExcite(inner, max(hidden, 1), layers.act())
    branch.expand = layers.conv(inner, channels, act=False)
    shortcut = nn.Sequential()
    if project:
        if style.resnet_d and stride > 1:
            shortcut.pool = nn.AvgPool2d(stride, ceil_mode=True, count_include_pad=False)
            stride = 1
        shortcut.project = layers.conv(in_channels, channels, stride=stride, act=False)
    return Residual(branch, shortcut, layers.act(), drop_path_rate)


def basic_block(
    in_channels: int, channels: int, layers: Layers, *, stride: int, drop_path_rate: float
) -> Residual:
    branch = nn.Sequential(
        layers.conv(in_channels, channels, 3, stride), layers.conv(channels, channels, 3, act=False)
    )
    shortcut = nn.Sequential()
    if stride > 1 or in_channels != channels:
        shortcut.project = layers.conv(in_channels, channels, stride=stride, act=False)
    return Residual(branch, shortcut, layers.act(), drop_path_rate)
