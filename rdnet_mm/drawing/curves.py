"""Plot a training run's loss and validation metrics."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

Curve = Sequence[tuple[int, float]]

_HEADLINE = re.compile(r'(mIoU|aAcc|mAP|mAP_50|accuracy/top\d)$')


def plot_curves(path: Path, loss: Curve, metrics: Mapping[str, Curve]) -> None:
    """Draw (step, value) points: the loss on the left, the headline metrics on the right."""
    shown = [name for name in metrics if _HEADLINE.search(name)] or list(metrics)[:4]
    figure = Figure(figsize=(10, 3.6), layout='constrained')
    left, right = figure.subplots(1, 2, sharex=True)
    if loss:
        left.plot(*zip(*loss, strict=True), marker='.' if len(loss) < 30 else '')
    for name in shown:
        right.plot(*zip(*metrics[name], strict=True), marker='o')
    if shown:
        # A metric may contain a class name, and a `$` in it must not be parsed as LaTeX.
        for text in right.legend(shown).texts:
            text.set_parse_math(False)
    for axes, title in ((left, 'Training loss'), (right, 'Validation')):
        axes.set(title=title, xlabel='step')
        axes.grid(alpha=0.3)
    figure.savefig(path, format='png', dpi=110)
