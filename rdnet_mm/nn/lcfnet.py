"""LCFNet's backbones: a ResNet-D with squeeze-and-excitation, and the CIFAR ResNets."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

from torch import nn

from rdnet_mm.errors import UserError
from rdnet_mm.nn.arch import check_per_stage, resolve_arch
from rdnet_mm.nn.backbone import Backbone, drop_path_rates, stage_strides
from rdnet_mm.nn.layers import ActFactory, NormFactory
from rdnet_mm.nn.residual import BlockStyle, Layers, basic_block, bottleneck


@dataclass(frozen=True)
class LCFNetArch(BlockStyle):
    """The shape of an LCFNet backbone. It also has the fields of `BlockStyle`.

    Attributes:
        widths, depths: Each stage's output channels and its number of blocks.
        regnet_stem: One 3×3 conv, after which the first stage downsamples in place of a pool.
    """

    widths: tuple[int, ...]
    depths: tuple[int, ...]
    stem_channels: int = 64
    regnet_stem: bool = False

    def __post_init__(self) -> None:
        check_per_stage(self, 'widths', 'depths')


ARCHS = {
    'small': LCFNetArch((256, 512, 1024, 1024), (3, 4, 6, 3)),
    'medium': LCFNetArch((256, 512, 1024, 1024), (3, 4, 6, 3)),  # it differs in its head
    'large': LCFNetArch((256, 512, 1216, 1216), (4, 5, 12, 3)),
}


def lcfnet_channels(arch: str | Mapping[str, Any] | LCFNetArch) -> list[int]:
    """The channels of the four stages' outputs, without building the network."""
    return list(resolve_arch(arch, ARCHS).widths)


def lcfnet_block(arch: str | Mapping[str, Any] | LCFNetArch) -> dict[str, Any]:
    """The `BlockStyle` fields of `arch`. Pass them as `LCFNeck`'s `block` to match the backbone."""
    values = asdict(resolve_arch(arch, ARCHS))
    return {field.name: values[field.name] for field in fields(BlockStyle)}


class LCFNet(Backbone):
    """LCFNet's four backbone stages. `Backbone` describes the arguments that are left out here.

    Args:
        arch: 'small', 'medium', 'large', or a dict of the fields of `LCFNetArch` to change in the
            size that its `base` names ('small' by default).
        output_stride: 32, 16 or 8. For 16 and 8, later stages dilate instead of downsampling.
            The weights have the same shapes either way.
    """

    def __init__(
        self,
        arch: str | Mapping[str, Any] | LCFNetArch = 'small',
        in_channels: int = 3,
        out_indices: int | Sequence[int] = (3,),
        output_stride: int = 32,
        frozen_stages: int = -1,
        norm_eval: bool = False,
        with_cp: bool = False,
        drop_path_rate: float = 0.0,
        norm: NormFactory = Layers.norm,
        act: ActFactory = Layers.act,
    ) -> None:
        shape = resolve_arch(arch, ARCHS)
        layers = Layers(norm, act)
        strides = stage_strides(output_stride)
        rates = drop_path_rates(drop_path_rate, sum(shape.depths))
        channels, stride, dilation = shape.stem_channels, 2 if shape.regnet_stem else 4, 1
        stages: list[list[nn.Module]] = [[] for _ in strides]
        for stage, (width, depth) in enumerate(zip(shape.widths, shape.depths, strict=True)):
            for index in range(depth):
                block = bottleneck(
                    channels,
                    width,
                    shape,
                    layers,
                    project=index == 0,
                    stride=strides[stage] // stride,
                    dilation=dilation,
                    drop_path_rate=next(rates),
                )
                stages[stage].append(block)
                # Updated afterwards, since a stage's first block keeps the previous dilation.
                channels, stride, dilation = width, strides[stage], 4 * 2**stage // strides[stage]
        stem = _stem(shape, in_channels, layers)
        super().__init__(
            stem, stages, shape.widths, strides, out_indices, frozen_stages, norm_eval, with_cp
        )
        sizes = {ARCHS['small']: 'LCFNet-S/M', ARCHS['large']: 'LCFNet-L'}
        self.title = sizes.get(shape, 'a custom LCFNet')


def _stem(shape: LCFNetArch, in_channels: int, layers: Layers) -> nn.Module:
    width = shape.stem_channels
    if shape.regnet_stem:
        return layers.conv(in_channels, width, 3, stride=2)
    if shape.resnet_d:
        half = width // 2
        stem = layers.conv(in_channels, half, 3, stride=2)
        stem.deep = nn.Sequential(layers.conv(half, half, 3), layers.conv(half, width, 3))
    else:
        stem = layers.conv(in_channels, width, 7, stride=2)
    stem.pool = nn.MaxPool2d(3, stride=2, padding=1)
    return stem


def cifar_channels(depth: int) -> list[int]:
    """The channels of each block of `LCFResNetCIFAR`."""
    convs, first = (3, 64) if depth >= 47 else (2, 16)
    if depth < 8 or (depth - 2) % (3 * convs):
        raise UserError(
            f'depth={depth} must be 6n + 2 below 47 (basic blocks, such as 32), '
            'or 9n + 2 from there on (bottlenecks, such as 110).'
        )
    return [first * 2**stage for stage in range(3) for _ in range((depth - 2) // (3 * convs))]


class LCFResNetCIFAR(Backbone):
    """A ResNet for 32×32 images that returns every block's output.

    Here `out_indices` and `frozen_stages` count blocks.
    """

    def __init__(
        self,
        depth: int = 110,
        in_channels: int = 3,
        out_indices: int | Sequence[int] | None = None,
        frozen_stages: int = -1,
        norm_eval: bool = False,
        with_cp: bool = False,
        drop_path_rate: float = 0.0,
        norm: NormFactory = Layers.norm,
        act: ActFactory = Layers.act,
    ) -> None:
        widths = cifar_channels(depth)
        strides = [width // widths[0] for width in widths]
        layers, style = Layers(norm, act), BlockStyle(se=False, resnet_d=False)
        rates = drop_path_rates(drop_path_rate, len(widths))
        blocks = []
        for index, (before, width) in enumerate(zip([16, *widths], widths, strict=False)):
            options: Any = dict(stride=width // before if index else 1, drop_path_rate=next(rates))
            if widths[0] == 16:
                blocks.append(basic_block(before, width, layers, **options))
            else:
                project = before != width
                blocks.append(bottleneck(before, width, style, layers, project=project, **options))
        stem, stages = layers.conv(in_channels, 16, 3), [[block] for block in blocks]
        outputs = range(len(blocks)) if out_indices is None else out_indices
        super().__init__(stem, stages, widths, strides, outputs, frozen_stages, norm_eval, with_cp)
        self.title = f'the CIFAR ResNet-{depth}'
