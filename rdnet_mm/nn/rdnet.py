"""RDNet, from "DenseNets Reloaded" (Kim, Heo and Han, arXiv:2403.19588)."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rdnet_mm.errors import UserError
from rdnet_mm.nn.arch import check_per_stage, resolve_arch
from rdnet_mm.nn.backbone import Backbone, drop_path_rates, stage_strides
from rdnet_mm.nn.layers import ActFactory, DropPath, LayerNorm2d, NormFactory, is_plain
from rdnet_mm.ops.channel_scale import Scales, scale_channels
from rdnet_mm.ops.dense import grow
from rdnet_mm.ops.dispatch import feature_dtype
from rdnet_mm.ops.mixer import MixerWeights, mix


class BlockPlan(NamedTuple):
    stage: int
    in_channels: int
    #: The input channels of each of the block's mixers.
    widths: range
    out_channels: int


@dataclass(frozen=True)
class RDNetArch:
    """The shape of an RDNet. The tuples have one entry for each stage.

    Attributes:
        growth_rates: Channels that each mixer adds.
        depths: Mixers in each stage.
        transition_interval: Mixers in a block. A stage's last block takes what is left over.
        transition_ratio: The fraction of channels that a transition keeps.
        ese: Whether the stage's mixers end in channel attention.
    """

    stem_channels: int
    growth_rates: tuple[int, ...]
    depths: tuple[int, ...]
    expansion_ratio: float = 4
    kernel_size: int = 7
    transition_interval: int = 3
    transition_ratio: float = 0.5
    ese: tuple[bool, ...] = (False, False, True, True)

    def __post_init__(self) -> None:
        check_per_stage(self, 'growth_rates', 'depths')
        if isinstance(self.ese, bool):
            object.__setattr__(self, 'ese', (self.ese,) * 4)
        if len(self.ese) != 4:
            raise UserError(f'arch.ese={self.ese} must be one boolean, or one for each stage.')
        if self.kernel_size < 1 or self.kernel_size % 2 == 0:
            raise UserError(f'arch.kernel_size={self.kernel_size} must be odd and positive.')
        if self.transition_interval < 1:
            raise UserError(f'arch.transition_interval={self.transition_interval} must be >= 1.')
        if any(self.hidden_channels(block.widths[0]) < 8 for block in self.blocks()):
            raise UserError(
                'arch leaves a layer with no channels, since widths round down to a multiple of 8. '
                'Raise stem_channels, growth_rates, expansion_ratio or transition_ratio.'
            )

    def blocks(self) -> Iterator[BlockPlan]:
        channels = self.stem_channels
        for stage, (growth, depth) in enumerate(zip(self.growth_rates, self.depths, strict=True)):
            for done in range(0, depth, self.transition_interval):
                first = _round_down(channels * self.transition_ratio) if stage or done else channels
                last = first + growth * min(self.transition_interval, depth - done)
                yield BlockPlan(stage, channels, range(first, last, growth), last)
                channels = last

    def hidden_channels(self, channels: int) -> int:
        return _round_down(channels * self.expansion_ratio)


def _round_down(channels: float) -> int:
    return int(channels / 8) * 8


ARCHS = {
    'tiny': RDNetArch(64, (64, 104, 128, 224), (3, 3, 12, 3)),
    'small': RDNetArch(72, (64, 128, 128, 240), (3, 3, 21, 6)),
    'base': RDNetArch(120, (96, 128, 168, 336), (3, 3, 21, 6)),
    'large': RDNetArch(144, (128, 192, 256, 360), (3, 3, 24, 6)),
}


def rdnet_channels(arch: str | Mapping[str, Any] | RDNetArch) -> list[int]:
    """The channels of the four stages' outputs, without building the network."""
    return list({b.stage: b.out_channels for b in resolve_arch(arch, ARCHS).blocks()}.values())


class PatchConv(nn.Conv2d):
    """An unpadded conv that also takes maps smaller than its kernel.

    With stride 1 it keeps the map's size, and so gives the strided result at every offset.
    """

    def forward(self, x: Tensor) -> Tensor:
        reach = (self.kernel_size[0] - 1) * self.dilation[0]
        if self.stride[0] == 1:
            below = right = reach
        else:
            below, right = (max(reach + 1 - side, 0) for side in x.shape[2:])
        return super().forward(F.pad(x, (0, right, 0, below)) if below or right else x)


class ESE(nn.Module):
    """Effective squeeze-and-excitation: a gate for each channel, from its mean over space."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.fc = nn.Conv2d(channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x * F.hardsigmoid(self.fc(x.mean((2, 3), keepdim=True)))


class Mixer(nn.Module):
    """Make (N, growth rate, H, W) new features from (N, channels, H, W)."""

    def __init__(
        self,
        arch: RDNetArch,
        stage: int,
        channels: int,
        dilation: int,
        drop_path_rate: float,
        layer_scale: float,
        norm: NormFactory,
        act: ActFactory,
    ) -> None:
        super().__init__()
        growth, hidden = arch.growth_rates[stage], arch.hidden_channels(channels)
        padding = arch.kernel_size // 2 * dilation
        self.dwconv = nn.Conv2d(
            channels, channels, arch.kernel_size, 1, padding, dilation, groups=channels
        )
        self.norm = norm(channels)
        self.expand = nn.Conv2d(channels, hidden, 1)
        self.act = act()
        self.project = nn.Conv2d(hidden, growth, 1)
        self.ese = ESE(growth) if arch.ese[stage] else nn.Identity()
        self.gamma = (
            nn.Parameter(torch.full((growth,), float(layer_scale))) if layer_scale else None
        )
        self.drop_path = DropPath(drop_path_rate)

    def forward(self, x: Tensor) -> Tensor:
        return self._scaled(self._body(x))

    def _body(self, x: Tensor) -> Tensor:
        layers: Any = self.dwconv, self.norm, self.expand, self.project
        dwconv, norm, expand, project = layers
        fusable = (
            all(is_plain(conv, nn.Conv2d) for conv in (dwconv, expand, project))
            and is_plain(norm, LayerNorm2d)
            and is_plain(self.act, nn.GELU)
            and self.act.approximate == 'none'
        )
        if not fusable:
            return project(self.act(expand(norm(dwconv(x)))))
        weights = MixerWeights(*(t for layer in layers for t in (layer.weight, layer.bias)))
        return mix(x, weights, dwconv.dilation[0], norm.eps)

    def _scaled(self, new: Tensor) -> Tensor:
        ese: Any = self.ese
        gated = is_plain(ese, ESE) and is_plain(ese.fc, nn.Conv2d)
        gate, bias = (ese.fc.weight, ese.fc.bias) if gated else (None, None)
        if not gated:
            new = ese(new)
        if is_plain(self.drop_path, DropPath):
            return scale_channels(new, Scales(gate, bias, self.gamma, self.drop_path.draw(new)))
        return self.drop_path(scale_channels(new, Scales(gate, bias, self.gamma, None)))


class DenseMixers(nn.Sequential):
    """Each mixer appends its new features to all that came before."""

    def forward(self, x: Tensor) -> Tensor:
        last: Any = self[-1]
        channels = last.dwconv.in_channels + last.project.out_channels
        return grow(x.to(feature_dtype(x)), self, channels)


class RDNet(Backbone):
    """RDNet as a feature extractor. `Backbone` describes the arguments that are left out here.

    Args:
        arch: 'tiny', 'small', 'base', 'large', or a dict of the fields of `RDNetArch` to change
            in the size that its `base` names ('tiny' by default).
        output_stride: 32, 16 or 8. For 16 and 8, later stages dilate instead of downsampling.
            The weights have the same shapes either way.
        layer_scale_init_value: 0 disables layer scale.
        out_norm: Builds a norm for each output.
        gap_before_final_norm: Return (N, C) vectors: each output averaged over space, then
            normalised by `out_norm`, or else by `norm`.
        out_norm_indices: The stages that get `out_norm`, if not all of `out_indices`. The norm of
            an output that nothing reads would get no gradient, which DDP refuses.
    """

    def __init__(
        self,
        arch: str | Mapping[str, Any] | RDNetArch = 'tiny',
        in_channels: int = 3,
        out_indices: int | Sequence[int] = (3,),
        output_stride: int = 32,
        frozen_stages: int = -1,
        norm_eval: bool = False,
        with_cp: bool = False,
        drop_path_rate: float = 0.0,
        layer_scale_init_value: float = 1e-6,
        norm: NormFactory = LayerNorm2d,
        act: ActFactory = nn.GELU,
        out_norm: NormFactory | None = None,
        gap_before_final_norm: bool = False,
        out_norm_indices: Sequence[int] | None = None,
    ) -> None:
        shape = resolve_arch(arch, ARCHS)
        strides = stage_strides(output_stride)
        rates = drop_path_rates(drop_path_rate, sum(shape.depths))
        stages: list[list[nn.Module]] = [[] for _ in strides]
        for stage, channels, widths, _ in shape.blocks():
            dilation = 4 * 2**stage // strides[stage]
            block = nn.Sequential()
            if stage > 0 or stages[0]:  # every block but the very first starts with a transition
                if stages[stage]:
                    conv = nn.Conv2d(channels, widths[0], 1)
                elif dilation == 1:
                    conv = PatchConv(channels, widths[0], 2, stride=2)
                else:
                    conv = PatchConv(channels, widths[0], 2, dilation=dilation // 2)
                block.transition = nn.Sequential(OrderedDict(norm=norm(channels), conv=conv))
            block.mixers = DenseMixers(
                *(
                    Mixer(shape, stage, c, dilation, next(rates), layer_scale_init_value, norm, act)
                    for c in widths
                )
            )
            stages[stage].append(block)
        patchify = PatchConv(in_channels, shape.stem_channels, 4, stride=4)
        stem = nn.Sequential(OrderedDict(conv=patchify, norm=norm(shape.stem_channels)))
        out_widths = rdnet_channels(shape)
        super().__init__(
            stem, stages, out_widths, strides, out_indices, frozen_stages, norm_eval, with_cp
        )
        sizes = {known: f'RDNet-{name[0].upper()}' for name, known in ARCHS.items()}
        self.title = sizes.get(shape, 'a custom RDNet')

        normalised = self.out_indices if out_norm_indices is None else out_norm_indices
        if not set(normalised) <= set(self.out_indices):
            raise UserError(
                f'out_norm_indices={out_norm_indices} must be among out_indices={self.out_indices}.'
            )
        # Separate keys keep a classifier's final norm from loading into a detector's output norm.
        self.out_norms, self.pool_norms = nn.ModuleDict(), nn.ModuleDict()
        for stage, channels in zip(self.out_indices, self.out_channels, strict=True):
            if gap_before_final_norm:
                self.pool_norms[str(stage)] = (out_norm or norm)(channels)
            elif out_norm and stage in normalised:
                self.out_norms[str(stage)] = out_norm(channels)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight)

    def finish(self, stage: int, x: Tensor) -> Tensor:
        if self.pool_norms:
            return self.pool_norms[str(stage)](x.mean((2, 3), keepdim=True)).flatten(1)
        return self.out_norms[str(stage)](x) if str(stage) in self.out_norms else x
