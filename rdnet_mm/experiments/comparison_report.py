"""Sum up a finished comparison: its table, its verdicts, `results.json` and its figure."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from statistics import fmean, median, stdev
from typing import Any

import torch
from mmengine.config import Config
from mmengine.device import get_device

from rdnet_mm.analysis import cost
from rdnet_mm.analysis.significance import Difference, differences
from rdnet_mm.compat.noise import quiet
from rdnet_mm.drawing.charts import plot_comparison
from rdnet_mm.engine.build import model_of
from rdnet_mm.errors import UserError
from rdnet_mm.experiments.compare import FIGURE, RESULTS, Candidate, write_text
from rdnet_mm.experiments.profile import forward_pass
from rdnet_mm.outputs import write_result
from rdnet_mm.tasks import task_of

#: Each cost's key in `results.json`, with its title and its unit.
_COSTS = {
    'train_seconds': ('Training (min)', 60),
    'peak_bytes': ('Peak memory (GiB)', 2**30),
    'parameters': ('Parameters (M)', 1e6),
    'latency_seconds': ('Latency (ms)', 1e-3),
}


def report(candidates: Sequence[Candidate], seeds: int, metric: str | None, out: Path) -> str:
    """Write `results.json` and the figure into `out`, and return the text to print."""
    cfg = candidates[0].cfg
    metric, shape = metric or _default_metric(cfg), task_of(cfg).input_shape(cfg)
    rows = {each.name: _summary(each, seeds, metric) for each in candidates}
    for row, costs in zip(rows.values(), _model_costs(candidates, shape), strict=True):
        row.update(costs)
    scores = {name: row['scores'] for name, row in rows.items()}
    pairs = differences(scores)
    machines = sorted({run['hardware'] for row in rows.values() for run in row['runs']})
    results = {'metric': metric, 'hardware': machines, 'latency_shape': shape, 'backbones': rows}
    results['differences'] = [{**asdict(pair), 'is_real': pair.is_real} for pair in pairs]
    write_text(out / RESULTS, json.dumps(results, indent=1))

    costs = {title: [r[key] / unit for r in rows.values()] for key, (title, unit) in _COSTS.items()}
    verdicts = _verdicts(pairs, seeds)
    figure = partial(plot_comparison, metric=metric, scores=scores, costs=costs, notes=verdicts[:6])
    write_result('compare', out / FIGURE, figure)
    spread = f', as the mean and std of {seeds} seeds' if seeds > 1 else ''
    notes = [
        f'The final weights were scored on the validation images{spread}.',
        f'Latency is for one image of {shape[0]}×{shape[1]}.',
        f'Trained on {" and ".join(machines)}.',
    ]
    if len(machines) > 1:
        notes.append('The hardware differed between runs, so do not compare their time or memory.')
    notes.append(f'Wrote {out / RESULTS} and {out / FIGURE}')
    paragraphs = _table(metric, rows, costs), verdicts, notes
    return '\n\n'.join('\n'.join(lines) for lines in paragraphs if lines)


def _default_metric(cfg: Config) -> str:
    """The one by which the config picks its best checkpoint, or else the task's usual one."""
    best = (cfg.get('default_hooks', {}).get('checkpoint') or {}).get('save_best')
    best = best[0] if isinstance(best, list | tuple) else best
    return task_of(cfg).recipe.best_metric if best in (None, 'auto') else best


def _summary(candidate: Candidate, seeds: int, metric: str) -> dict[str, Any]:
    runs: list[Any] = [candidate.record(seed) for seed in range(seeds)]
    for seed, run in enumerate(runs):
        if metric not in run['scores']:
            raise UserError(
                f'{candidate.work_dir(seed)} has no finite score called {metric!r}. It has '
                f'{", ".join(run["scores"]) or "none"}. To compare another score, run the same '
                'command with `--metric`. Nothing is trained again.'
            )
    scores = [run['scores'][metric] for run in runs]
    return {
        'mean': fmean(scores),
        'std': stdev(scores) if seeds > 1 else None,
        'scores': scores,
        'train_seconds': median(run['seconds'] for run in runs),
        'peak_bytes': max(run['peak_bytes'] for run in runs),
        'runs': runs,
    }


def _model_costs(candidates: Sequence[Candidate], shape: tuple[int, int]) -> list[dict[str, Any]]:
    """Each whole model's size and latency, as `profile` measures them."""
    device = torch.device(get_device())
    with quiet():
        models = [model_of(each.cfg).to(device) for each in candidates]
    works = [forward_pass(c.cfg, model, shape) for c, model in zip(candidates, models, strict=True)]
    return [
        {'parameters': sum(p.numel() for p in model.parameters()), 'latency_seconds': seconds}
        for model, seconds in zip(models, cost.median_seconds(works, device, 9), strict=True)
    ]


def _table(metric: str, rows: Mapping[str, Any], costs: Mapping[str, list[float]]) -> list[str]:
    """The lines of a Markdown table that is aligned in a terminal too."""
    scores = [
        f'{row["mean"]:.4g}' + ('' if row['std'] is None else f' ± {row["std"]:.2g}')
        for row in rows.values()
    ]
    columns = [['Backbone', *rows], [metric, *scores]]
    columns += [[title, *(f'{value:,.2f}' for value in values)] for title, values in costs.items()]
    widths = [max(map(len, column)) for column in columns]
    head, *body = zip(*columns, strict=True)
    lines = head, ['-' * width for width in widths], *body
    return [f'| {" | ".join(map(str.ljust, cells, widths))} |' for cells in lines]


def _verdicts(pairs: Sequence[Difference], seeds: int) -> list[str]:
    if pairs and seeds == 1:
        return [
            'One seed cannot show whether any of these differences is more than noise. '
            'Add `--seeds 3`: the finished runs are kept.'
        ]
    lines = []
    for pair in pairs:
        if pair.p is None:
            verdict = 'cannot be tested, since the seeds all gave the same score'
        else:
            verdict = f'is {"beyond" if pair.is_real else "within"} the noise (p = {pair.p:.2g})'
        lines.append(f'{pair.higher} is {pair.gap:.3g} above {pair.lower}, which {verdict}.')
    return lines
