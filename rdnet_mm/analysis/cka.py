"""Centred kernel alignment between layers, summed over mini-batches.

The estimator is the unbiased one of Nguyen, Raghu and Kornblith (arXiv:2010.15327), so its value
does not depend on the size of the batches, and memory does not grow with the data.
"""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from rdnet_mm.errors import UserError

SMALLEST_BATCH = 4


def centred_gram(features: Tensor) -> Tensor:
    """The U-centred Gram matrix of (n, ...) features, flat, and scaled so that the dot product
    of two is their unbiased HSIC."""
    n = len(features)
    flat = features.flatten(1).float()
    flat = flat - flat.mean(dim=0)  # the result is the same, but rounds less
    gram = (flat @ flat.T).double().fill_diagonal_(0)
    sums = gram.sum(dim=0) / (n - 2)
    gram += sums.sum() / (n - 1) - sums[:, None] - sums[None]
    return gram.fill_diagonal_(0).flatten() / (n * (n - 3)) ** 0.5


def cka(batches: Iterable[Tensor]) -> Tensor:
    """(layers, layers), from each batch's `centred_gram` of every layer, stacked."""
    hsic = torch.as_tensor(sum(grams @ grams.T for grams in batches))
    lengths = hsic.diagonal().sqrt()
    return hsic / lengths[:, None] / lengths[None]


def branch_grams(network: Callable[[Tensor], object], images: Tensor) -> Tensor:
    """`centred_gram` of each block's features before its shortcut, in the order that they run."""
    with torch.no_grad(), _Branches(images) as branches:
        network(images)
    if not branches.grams:
        raise UserError('This network has no shortcut, by addition or by concatenation.')
    return torch.stack(branches.grams)


class _Branches(TorchFunctionMode):
    """Finds shortcuts in any network, by watching it run.

    A shortcut adds or concatenates two activations. The branch is the deeper of the two, counted
    in operations from the input.
    """

    def __init__(self, images: Tensor) -> None:
        super().__init__()
        self.batch = len(images)
        self.depths = WeakTensorKeyDictionary({images: 0})
        self.grams: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [*args, *(kwargs or {}).values()]
        flat = [x for arg in given for x in (arg if isinstance(arg, list | tuple) else [arg])]
        inputs = [x for x in flat if isinstance(x, Tensor) and x in self.depths]
        depths = [self.depths[x] for x in inputs]
        if len(set(depths)) > 1 and self._is_shortcut(getattr(func, '__name__', ''), inputs):
            self.grams.append(centred_gram(inputs[depths.index(max(depths))]))
        result = func(*args, **(kwargs or {}))
        for x in result if isinstance(result, list | tuple) else [result]:
            if inputs and isinstance(x, Tensor):
                self.depths[x] = max(depths) + 1
        return result

    def _is_shortcut(self, name: str, inputs: Sequence[Tensor]) -> bool:
        if any(x.ndim < 3 or len(x) != self.batch for x in inputs):
            return False
        if name in ('cat', 'concat'):
            return all(x.ndim == 4 and x.shape[2:] == inputs[0].shape[2:] for x in inputs)
        return name.strip('_') in ('add', 'iadd', 'radd') and inputs[0].shape == inputs[1].shape


def plot_cka(path: Path, panels: Sequence[tuple[str, str, Tensor]]) -> None:
    """A heat map for each (name of the rows' model, name of the columns', matrix)."""
    figure = Figure(figsize=(4.2 * len(panels) + 0.8, 4), layout='constrained')
    row = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, (rows, columns, matrix) in zip(row, panels, strict=True):
        heat = axes.imshow(matrix.cpu(), 'magma', vmin=0, vmax=1, origin='lower', aspect='auto')
        axes.set_xlabel(f'block of {columns}', parse_math=False)
        axes.set_ylabel(f'block of {rows}', parse_math=False)
        axes.locator_params(integer=True)
    figure.colorbar(heat, ax=row, label='CKA')
    figure.savefig(path, dpi=100)
