"""The figures of the resolution and robustness analyses."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure


def plot_columns(path: Path, rows: Sequence[Mapping[str, float]]) -> None:
    """A panel for each column of a table, against its first column."""
    x, *columns = rows[0]
    figure = Figure(figsize=(3.6 * len(columns), 3.2), layout='constrained')
    for axes, column in zip(figure.subplots(1, len(columns)), columns, strict=True):
        axes.plot([row[x] for row in rows], [row[column] for row in rows], marker='o')
        axes.set(xlabel=x, title=column)
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=110)


def plot_bars(path: Path, values: Mapping[str, float], label: str) -> None:
    figure = Figure(figsize=(1.1 * len(values) + 2, 3.2), layout='constrained')
    axes = figure.subplots()
    axes.bar_label(axes.bar(list(values), list(values.values())), fmt='%.1f')
    axes.set(ylabel=label, ylim=(0, 108))
    figure.savefig(path, dpi=110)
