"""Two generators of 32×32 images that differ only in their stages, and the critic for both."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

from rdnet_mm.nn.layers import LayerNorm2d, channels_last
from rdnet_mm.nn.rdnet import ARCHS, DenseMixers, Mixer

IMAGE_SIZE = 32
LATENT_SIZE = 128
#: The channels at 4, 8, 16 and 32 pixels. They give the residual generator 5.4M parameters.
WIDTHS = 384, 320, 256, 224
#: The channels that each mixer adds in each stage. They give the dense generator 5.6M.
GROWTH_RATES = 56, 48, 48
MIXERS_PER_STAGE = 3


class Generator(nn.Module):
    """Map (N, LATENT_SIZE) noise to (N, 3, 32, 32) images in [-1, 1].

    Args:
        width: The channels of the first map, which is 4×4.
        stages: Each one doubles the map's size.
        out_width: The channels that the last stage returns.
    """

    def __init__(self, width: int, stages: Iterable[nn.Module], out_width: int) -> None:
        super().__init__()
        self.stem = nn.Linear(LATENT_SIZE, width * 4 * 4)
        self.stages = nn.Sequential(*stages)
        self.head = nn.Sequential(
            nn.BatchNorm2d(out_width), nn.ReLU(), _conv3x3(out_width, 3), nn.Tanh()
        )

    def forward(self, noise: Tensor) -> Tensor:
        x = channels_last(self.stem(noise).unflatten(1, (-1, 4, 4)))
        return self.head(self.stages(x))


class ResidualStage(nn.Module):
    """A pre-activation residual block that upsamples."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.BatchNorm2d(channels),
            nn.ReLU(),
            nn.Upsample(scale_factor=2),
            _conv3x3(channels, width),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            _conv3x3(width, width),
        )
        self.shortcut = nn.Sequential(nn.Conv2d(channels, width, 1), nn.Upsample(scale_factor=2))

    def forward(self, x: Tensor) -> Tensor:
        return self.shortcut(x) + self.body(x)


class DenseStage(nn.Sequential):
    """RDNet's block: a transition, which here upsamples, and then densely connected mixers."""

    def __init__(self, channels: int, width: int, growth_rate: int) -> None:
        arch = replace(ARCHS['tiny'], growth_rates=(growth_rate,) * 4, ese=(False,) * 4)
        mixers = (
            Mixer(
                arch,
                stage=0,
                channels=width + index * growth_rate,
                dilation=1,
                drop_path_rate=0,
                layer_scale=0,
                norm=LayerNorm2d,
                act=nn.GELU,
            )
            for index in range(MIXERS_PER_STAGE)
        )
        super().__init__(
            LayerNorm2d(channels),
            nn.Conv2d(channels, width, 1),
            nn.Upsample(scale_factor=2),
            DenseMixers(*mixers),
        )


def residual_generator(shrink: int = 1) -> Generator:
    """`shrink` divides every width."""
    widths = [width // shrink for width in WIDTHS]
    return Generator(widths[0], (ResidualStage(*pair) for pair in pairwise(widths)), widths[-1])


def dense_generator(shrink: int = 1) -> Generator:
    """`shrink` divides every width and growth rate."""
    first, *widths = (width // shrink for width in WIDTHS)
    channels, stages = first, []
    for width, growth_rate in zip(widths, GROWTH_RATES, strict=True):
        stages.append(DenseStage(channels, width, growth_rate // shrink))
        channels = width + MIXERS_PER_STAGE * (growth_rate // shrink)
    return Generator(first, stages, channels)


GENERATORS = {'residual': residual_generator, 'dense': dense_generator}


class CriticBlock(nn.Module):
    """A residual block without norms, since the gradient penalty applies to each image alone."""

    def __init__(self, channels: int, width: int, downsample: bool, first: bool = False) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Identity() if first else nn.ReLU(),  # a ReLU would discard the dark pixels
            _conv3x3(channels, width),
            nn.ReLU(),
            _conv3x3(width, width),
            nn.AvgPool2d(2) if downsample else nn.Identity(),
        )
        self.shortcut = nn.Sequential()
        if downsample:
            self.shortcut.extend([nn.AvgPool2d(2), nn.Conv2d(channels, width, 1)])

    def forward(self, x: Tensor) -> Tensor:
        return self.shortcut(x) + self.body(x)


class Critic(nn.Module):
    """Map (N, 3, 32, 32) images to (N,) scores, which are higher for real images."""

    def __init__(self, shrink: int = 1) -> None:
        super().__init__()
        width = 128 // shrink
        self.blocks = nn.Sequential(
            CriticBlock(3, width, downsample=True, first=True),
            CriticBlock(width, width, downsample=True),
            CriticBlock(width, width, downsample=False),
            CriticBlock(width, width, downsample=False),
        )
        self.score = nn.Linear(width, 1, bias=False)  # a bias would cancel out of both losses
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_uniform_(module.weight, nonlinearity='linear')

    def forward(self, images: Tensor) -> Tensor:
        features = F.relu(self.blocks(channels_last(images)))
        return self.score(features.mean((2, 3))).flatten()


def _conv3x3(channels: int, width: int) -> nn.Conv2d:
    return nn.Conv2d(channels, width, 3, padding=1)
