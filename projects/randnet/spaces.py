"""The spaces of the paper's Table 7, and the sampling of networks within their budgets."""

from dataclasses import dataclass, replace
from random import Random
from typing import NamedTuple

SHORTCUTS = 'add', 'concat'
BLOCKS = 'pre_norm', 'post_norm', 'post_norm_no_act'
KERNEL_SIZES = 3, 5, 7, 9
NORMS = 'BatchNorm', 'LayerNorm'
ACTIVATIONS = 'ReLU', 'SiLU', 'Mish', 'GELU', 'LeakyReLU'
#: The strengths of each augmentation, from the paper's appendix I.
AUGMENTATIONS = {
    'RandAugment': (3, 5, 7),
    'Mixup': (0.1, 0.3, 0.5),
    'CutMix': (0.1, 0.3, 0.5),
    'StochasticDepth': (0.05, 0.1),
    'RandomErasing': (0.25,),
}
STEM_KERNEL_SIZE = 7


class Layer(NamedTuple):
    """The random choices of one block, which has two convs with `inner_channels` between them."""

    inner_channels: int
    kernel_size: int
    norm: str
    activation: str


@dataclass(frozen=True)
class Arch:
    """One network. The stem and every block make `channels` features."""

    shortcut: str
    block: str
    channels: int
    layers: tuple[Layer, ...]

    def channels_after(self, blocks: int) -> int:
        return self.channels * (blocks + 1 if self.shortcut == 'concat' else 1)

    @property
    def out_channels(self) -> int:
        return self.channels_after(len(self.layers))


@dataclass(frozen=True)
class Space:
    """The ranges that networks are drawn from, their budget, and how they are trained.

    Attributes:
        widths: The choices for both the inner and the output channels.
        parameters, macs: Open intervals. They count a classifier of `classes` classes, on images
            of `image_size`. The paper's FLOPs are multiply-accumulates.
    """

    depths: range
    widths: range
    parameters: tuple[float, float]
    macs: tuple[float, float]
    image_size: int = 64
    classes: int = 200
    epochs: int = 90
    batch_size: int = 256
    augmented: bool = False
    optimizer: str = 'SGD'

    @property
    def variants(self) -> tuple[str, ...]:
        """What the networks take in turn: an augmentation if there is any, or else a block."""
        return tuple(AUGMENTATIONS) if self.augmented else BLOCKS

    def cost(self, arch: Arch) -> tuple[int, int]:
        """A network's (parameters, MACs), which takes far less time than building it."""
        conv_weights = 3 * STEM_KERNEL_SIZE**2 * arch.channels
        normalised = arch.out_channels if arch.block == 'pre_norm' else arch.channels
        for index, layer in enumerate(arch.layers):
            channels, inner = arch.channels_after(index), layer.inner_channels
            conv_weights += layer.kernel_size**2 * inner * (channels + arch.channels)
            normalised += inner + (channels if arch.block == 'pre_norm' else arch.channels)
        classifier = arch.out_channels * self.classes
        parameters = conv_weights + 2 * normalised + classifier + self.classes
        return parameters, conv_weights * (self.image_size // 2) ** 2 + classifier

    def sample(self, random: Random, shortcut: str, block: str) -> Arch:
        """Draw networks until one fits the budget."""
        pick = random.choice
        for _ in range(100_000):
            layers = tuple(
                Layer(pick(self.widths), pick(KERNEL_SIZES), pick(NORMS), pick(ACTIVATIONS))
                for _ in range(pick(self.depths))
            )
            arch = Arch(shortcut, block, pick(self.widths), layers)
            budgets = zip(self.cost(arch), (self.parameters, self.macs), strict=True)
            if all(low < cost < high for cost, (low, high) in budgets):
                return arch
        raise ValueError(f'No {shortcut} network fits the budget of {self}.')


_C = Space(range(3, 13), range(64, 193, 8), (9e6, 10e6), (9e9, 10e9))
SPACES = {
    'A': Space(range(3, 7), range(32, 97, 8), (2e6, 2.5e6), (2e9, 2.5e9)),
    'B': Space(range(3, 9), range(64, 129, 8), (4e6, 5e6), (4e9, 5e9)),
    'C': _C,
    'D': replace(_C, epochs=180, augmented=True),
    'E': replace(_C, epochs=180, augmented=True, optimizer='AdamW'),
    # Not in the paper: small enough for a CPU.
    'mini': Space(
        range(3, 5),
        range(8, 25, 8),
        parameters=(40e3, 50e3),
        macs=(10e6, 12.5e6),
        image_size=32,
        classes=10,
        epochs=1,
        batch_size=32,
    ),
}


@dataclass(frozen=True)
class Trial:
    """A network to train. `strength` is that of the augmentation, if `variant` names one."""

    name: str
    arch: Arch
    variant: str
    strength: float | None
    seed: int


def draw_trial(space: Space, seed: int, shortcut: str, index: int) -> Trial:
    """A study's network number `index`. It does not depend on which others are drawn."""
    random = Random(f'{seed}/{shortcut}/{index}')
    variant = space.variants[index % len(space.variants)]
    arch = space.sample(random, shortcut, 'pre_norm' if space.augmented else variant)
    strength = random.choice(AUGMENTATIONS[variant]) if space.augmented else None
    return Trial(f'{shortcut}_{index:04}', arch, variant, strength, random.getrandbits(31))
