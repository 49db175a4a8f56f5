"""All that `export` does differently for each task."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rdnet_mm.analysis.exported import load_exported
from rdnet_mm.errors import UserError
from rdnet_mm.ops.pooling import adaptive_pool


class Graph(nn.Module):
    """The part of a model that is exported. This base class gives feature maps.

    It shares the model's layers, and `prepare` changes them.
    """

    #: The names of the file's outputs. Feature maps are numbered instead.
    outputs: Sequence[str] = ()
    #: Whether it takes any number of images, and not just one.
    batched = True
    #: Whether it pads the image as the model's data preprocessor does.
    pads = False
    #: Further arguments of `forward`, which become constants with these names in an ONNX file.
    constants: Mapping[str, float] = {}
    #: Further results of `forward`, which become inner values with these names in an ONNX file.
    probes: Sequence[str] = ()
    #: Each custom op in the graph -> a function that writes it in standard ONNX operators.
    translations: Mapping[Any, Callable[..., Any]] = {}

    def __init__(self, model: Any, neck: bool = True) -> None:
        super().__init__()
        necks = [getattr(model, 'neck', None)] if neck else []
        self.trunk = nn.Sequential(model.backbone, *filter(None, necks))

    def forward(self, images: Tensor, *constants: Tensor) -> tuple[Tensor, ...]:
        """From normalised (N, C, H, W) images to the outputs."""
        return tuple(self.trunk(images))

    def prepare(self) -> None:
        """Replace layers with equal ones that export better."""
        replace_layers(self, nn.AdaptiveAvgPool2d, _Pool)

    def check(self, file: Path, suffix: str, trials: Sequence[Tensor], tolerance: float) -> float:
        """Raise `Mismatch` unless the file agrees with this graph's model on random images.

        Returns:
            The largest difference, as a fraction of the largest value of its output.
        """
        run, _ = load_exported(file, suffix)
        differences = [
            (got - true).abs().max() / true.abs().max().clamp(min=1e-6)
            if got.shape == true.shape
            else torch.tensor(torch.inf)
            for images in trials
            for got, true in zip(run(images), self(images), strict=True)
        ]
        worst = float(torch.stack(differences).max())
        if not worst <= tolerance:
            raise Mismatch(f'The export differs from PyTorch by {worst:.2g} of its outputs.')
        return worst


class Logits(Graph):
    """Gives what `head` makes of the feature maps."""

    outputs = ('logits',)

    def __init__(self, model: Any, head: Any) -> None:
        super().__init__(model)
        self.head = head

    def forward(self, images: Tensor, *constants: Tensor) -> tuple[Tensor, ...]:
        return (self.head(self.trunk(images)),)


class Mismatch(UserError):
    """An exported file does not compute what its model does."""


@dataclass(frozen=True)
class Exporter:
    #: model -> its graph.
    graph: Callable[[Any], Graph] = Graph
    #: The stock types whose fast parts give a faster graph. Otherwise stock parts export best.
    fast_parts: Sequence[str] = ()
    #: (model, the file's suffix) -> a sentence on why the file can only give feature maps, if so.
    obstacle: Callable[[Any, str], str | None] = lambda model, suffix: None


def replace_layers(root: nn.Module, kind: type, replacement: Callable[[Any], nn.Module]) -> None:
    for name, layer in list(root.named_modules(remove_duplicate=False)):  # heads may share one
        if isinstance(layer, kind):
            root.set_submodule(name, replacement(layer))


class _Pool(nn.Module):
    def __init__(self, pool: Any) -> None:
        super().__init__()
        size = pool.output_size
        self.size = (size, size) if isinstance(size, int) else size

    def forward(self, x: Tensor) -> Tensor:
        return adaptive_pool(x, self.size)
