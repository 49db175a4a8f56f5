"""Breiman's strength and correlation of an ensemble: Eqs. 4–6 of the LCFNet paper."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor

from rdnet_mm.drawing.pictures import palette


def raw_margins(logits: Tensor, labels: Tensor) -> Tensor:
    """Eq. 5: 1 where a member is right, -1 where it votes for the rival class, else 0.

    The rival is the wrong class with the most votes; the mean probability settles a tie.

    Args:
        logits: (samples, members, classes).
        labels: (samples,).

    Returns:
        (samples, members).
    """
    votes = logits.argmax(dim=2)
    support = F.one_hot(votes, logits.shape[2]).sum(dim=1) + logits.double().softmax(2).mean(1) / 2
    rival = support.scatter(1, labels[:, None], -1.0).argmax(dim=1, keepdim=True)
    right = votes == labels[:, None]
    return right.to(torch.int8) - ((votes == rival) & ~right).to(torch.int8)


def diversity(margins: Tensor) -> dict[str, float]:
    """Strength, correlation, the bound on the error, and each member's accuracy in percent.

    Correlation is NaN unless two members' margins vary. The bound is NaN unless strength > 0.
    """
    margins = margins.double()
    strength = margins.mean()
    pairs = torch.triu_indices(margins.shape[1], margins.shape[1], offset=1)
    correlation = torch.atleast_2d(margins.T.corrcoef())[pairs[0], pairs[1]].nanmean()
    bound = correlation * (1 - strength**2) / strength**2 if strength > 0 else torch.nan
    accuracies = (margins == 1).double().mean(dim=0) * 100
    return {
        'strength': float(strength),
        'correlation': float(correlation),
        'bound': float(bound),
        **{f'top1_{i}': accuracy for i, accuracy in enumerate(accuracies.tolist())},
    }


def plot_tsne(path: Path, features: np.ndarray, title: str) -> None:
    """Embed (samples, members, D) features together, and colour them by member."""
    from sklearn.manifold import TSNE

    samples, members, _ = features.shape
    tsne = TSNE(perplexity=min(30, (samples * members - 1) / 3), random_state=0)
    points = tsne.fit_transform(features.reshape(samples * members, -1))
    figure = Figure(figsize=(7, 5.5), layout='constrained')
    axes = figure.subplots()
    for member, colour in enumerate(palette(members) / 255):
        x, y = points[member::members].T
        axes.scatter(x, y, s=6, color=colour, label=str(member))
    axes.set(title=title, xticks=[], yticks=[])
    figure.legend(title='sub-network', loc='outside right center', markerscale=2.5)
    figure.savefig(path, dpi=110)
