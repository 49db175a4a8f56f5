"""The figures of the analyses and of `compare`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean, stdev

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


def plot_comparison(
    path: Path,
    metric: str,
    scores: Mapping[str, Sequence[float]],
    costs: Mapping[str, Sequence[float]],
    notes: Sequence[str],
) -> None:
    """A row for each backbone: its seeds' scores with their mean and std, then a bar for each cost.

    Args:
        scores: Each backbone's score for each seed.
        costs: Each cost's value for each backbone, in the order of `scores`.
    """
    rows, colours = range(len(scores)), [f'C{i}' for i in range(len(scores))]
    height = 1 + 0.55 * len(scores) + 0.2 * len(notes)
    figure = Figure(figsize=(6 + 1.7 * len(costs), height), layout='constrained')
    widths = [2.2] + [1] * len(costs)
    first, *others = figure.subplots(1, len(widths), sharey=True, width_ratios=widths)
    for row, colour, values in zip(rows, colours, scores.values(), strict=True):
        mean, std = fmean(values), stdev(values) if len(values) > 1 else None
        first.errorbar(mean, row, xerr=std, color=colour, marker='D', capsize=4)
        first.plot(values, [row + 0.22] * len(values), '.', color=colour, alpha=0.6)
        first.annotate(f'{mean:.3g}', (mean, row), (0, 7), textcoords='offset points', ha='center')
    first.set_title(f'{metric}: mean, std and each seed', fontsize=10, parse_math=False)
    first.set(yticks=rows, yticklabels=list(scores), ylim=(len(scores) - 0.5, -0.6), xmargin=0.1)
    first.grid(axis='x', alpha=0.3)
    for axes, (title, values) in zip(others, costs.items(), strict=True):
        axes.bar_label(axes.barh(rows, values, 0.6, color=colours), fmt='%.3g', padding=2)
        axes.set_title(title, fontsize=10)
        axes.set(xticks=[], xmargin=0.35)
        axes.tick_params(left=False)
    figure.supxlabel('\n'.join(notes), fontsize=9, x=0.01, ha='left')
    figure.savefig(path, format='png', dpi=110)
