"""The paper's table and its plot of cumulative error, from the networks that have been trained."""

from collections.abc import Mapping, Sequence
from statistics import mean, stdev
from typing import Any

from matplotlib.figure import Figure
from scipy.stats import ttest_ind

from projects.randnet.spaces import SHORTCUTS

#: One trained network: its shortcut, variant, parameters, macs and top1.
Result = Mapping[str, Any]
#: Each column's heading, the unit of its values, and their decimal places.
_COLUMNS = {
    'macs': ('FLOPs (G)', 1e9, 3),
    'parameters': ('Params (M)', 1e6, 3),
    'top1': ('Top-1 (%)', 1, 1),
}


def split_diverged(results: Sequence[Result]) -> tuple[list[Result], dict[str, int]]:
    """The networks that have a top-1, and how many of each shortcut diverged and have none."""
    diverged = [row['shortcut'] for row in results if row['top1'] is None]
    scored = [row for row in results if row['top1'] is not None]
    return scored, {shortcut: diverged.count(shortcut) for shortcut in SHORTCUTS}


def compare(results: Sequence[Result]) -> dict[str, Any] | None:
    """Each shortcut's means and stds, and Welch's 95% interval for concat's gain in top-1.

    Returns None unless each shortcut has two or more networks.
    """
    groups = {name: [row for row in results if row['shortcut'] == name] for name in SHORTCUTS}
    if min(map(len, groups.values())) < 2:
        return None
    summary: dict[str, Any] = {}
    for shortcut, rows in groups.items():
        summary[shortcut] = {'networks': len(rows)}
        for column in _COLUMNS:
            values = [row[column] for row in rows]
            summary[shortcut][column] = {'mean': mean(values), 'std': stdev(values)}
    add, concat = ([row['top1'] for row in groups[name]] for name in SHORTCUTS)
    interval = ttest_ind(concat, add, equal_var=False).confidence_interval(0.95)
    return {**summary, 'gain': mean(concat) - mean(add), 'interval': [*map(float, interval)]}


def summarise(results: Sequence[Result], variants: Sequence[str]) -> dict[str, Any]:
    """Compare all the networks, and those of each variant, where there are enough of them."""
    groups = {name: [row for row in results if row['variant'] == name] for name in variants}
    compared = {name: compare(rows) for name, rows in {'all': results, **groups}.items()}
    return {name: summary for name, summary in compared.items() if summary}


def table(summaries: Mapping[str, Any]) -> str:
    """Markdown, with mean ± std in each cell."""
    headings = ['Networks', 'Shortcut', 'Count', *(column[0] for column in _COLUMNS.values())]
    rows = [[*headings, 'Gain (95% interval)'], ['---'] * (len(headings) + 1)]
    for name, summary in summaries.items():
        for shortcut in SHORTCUTS:
            own = summary[shortcut]
            cells = [
                f'{own[key]["mean"] / unit:.{places}f} ± {own[key]["std"] / unit:.{places}f}'
                for key, (_, unit, places) in _COLUMNS.items()
            ]
            gain = _gain(summary) if shortcut == 'concat' else ''
            rows.append([name, shortcut, str(own['networks']), *cells, gain])
    return '\n'.join(f'| {" | ".join(row)} |' for row in rows)


def draw(results: Sequence[Result], summaries: Mapping[str, Any], space: str) -> Figure:
    """The fraction of each shortcut's networks whose error is at most x. Higher is better."""
    figure = Figure(figsize=(5, 3.4), layout='constrained')
    axes = figure.subplots()
    for shortcut in SHORTCUTS:
        if errors := [100 - row['top1'] for row in results if row['shortcut'] == shortcut]:
            axes.ecdf(errors, label=f'{shortcut} ({len(errors)} networks)')
            axes.legend(loc='lower right')
    gain = f': concat gains {_gain(summaries["all"])}' if summaries else ''
    axes.set(title=f'RandNet {space}{gain}', xlabel='top-1 error (%)')
    axes.set(ylabel='cumulative probability')
    axes.grid(alpha=0.3)
    return figure


def _gain(summary: Mapping[str, Any]) -> str:
    low, high = summary['interval']
    return f'{summary["gain"]:+.1f} ({low:+.1f} to {high:+.1f})'
