"""The papers' analyses of a trained model, each as a table, JSON and a figure."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, combinations
from pathlib import Path
from statistics import mean
from typing import Any

from rdnet_mm.cli.common import CHECKPOINT_HELP, load_plugin, positive
from rdnet_mm.compat.packages import require_extra
from rdnet_mm.errors import UserError
from rdnet_mm.outputs import Outputs, add_overwrite_argument

MODEL_HELP = 'a config, or timm/NAME'
SHIFTS = {'v2': 'V2', 'objectnet': 'ObjectNet', 'a': 'A', 'sketch': 'Sketch', 'r': 'R'}


def add_arguments(parser: ArgumentParser) -> None:
    analyses = parser.add_subparsers(title='analyses', metavar='ANALYSIS', required=True)

    def command(analysis: Callable[[Namespace], None], *needs: str, one_model: bool = True) -> Any:
        sub = analyses.add_parser(
            analysis.__name__, help=analysis.__doc__, description=analysis.__doc__
        )
        sub.set_defaults(analysis=analysis, needs=needs, data_root=None, cfg_options=[])
        add = sub.add_argument
        add('--out', type=Path, default='work_dirs/analysis', metavar='DIR', help='for the results')
        add_overwrite_argument(sub)
        if one_model:
            add('model', metavar='MODEL', help=MODEL_HELP)
            add('checkpoint', nargs='?', metavar='CHECKPOINT', help=CHECKPOINT_HELP)
            add('--cfg-options', nargs='+', action='extend', default=[], metavar='KEY=VALUE')
        return add

    add = command(cka, one_model=False)
    add('models', nargs='+', metavar='MODEL', help=f'one or two, each {MODEL_HELP}')
    add('--weights', nargs='+', default=[], metavar='CHECKPOINT', help='one for each model')
    add('--images', nargs='+', required=True, metavar='INPUT', help='files, folders or globs')
    add('--size', type=positive, default=224, help='of the centre crops (default: 224)')
    add('--batch-size', type=positive, default=32, metavar='N')

    add = command(resolution)
    add('--sizes', nargs='+', type=positive, default=[224, 288, 352, 416, 480], metavar='N')
    add('--data-root', metavar='DIR', help="the data set's folder")

    add = command(robustness, 'timm')  # timm ships the lists of classes
    for name, title in {'imagenet': "ImageNet's validation set", **SHIFTS}.items():
        add(f'--{name}', type=Path, metavar='DIR', help=f'the folder of {title}')
    add('--batch-size', type=positive, default=32, metavar='N')

    add = command(diversity, 'sklearn')
    add('--data-root', metavar='DIR', help="the data set's folder")
    add('--points', type=positive, default=500, metavar='N', help='images in the t-SNE')


def run(args: Namespace) -> None:
    require_extra('analysis', *args.needs)
    load_plugin()
    from rdnet_mm.cfg.inputs import searched_folders
    from rdnet_mm.engine.error_messages import explained
    from rdnet_mm.experiments.features import network_config

    args.figure = args.out / f'{args.analysis.__name__}.png'
    files = args.figure, args.figure.with_suffix('.json')
    names = args.models if 'models' in args else [args.model]
    args.configs = [network_config(name, args.cfg_options, args.data_root) for name in names]
    outputs = Outputs(
        'analyze',
        files=files,
        inputs=_inputs(args),
        searched=(folder for cfg in args.configs for folder in searched_folders(cfg)),
        overwrite=args.overwrite,
    )
    args.out.mkdir(parents=True, exist_ok=True)
    with outputs, explained(training=False):
        args.analysis(args)
    print('Wrote {} and {}'.format(*files))


def _inputs(args: Namespace) -> Iterator[Path]:
    from rdnet_mm.cfg.inputs import config_inputs
    from rdnet_mm.data.inputs import find_images

    given = vars(args)
    for cfg in args.configs:
        yield from config_inputs(cfg, *(args.weights if 'models' in given else [args.checkpoint]))
    yield from find_images(given.get('images', ()))
    yield from filter(None, map(given.get, ('imagenet', *SHIFTS)))


def cka(args: Namespace) -> None:
    """How alike the blocks' features are, within a model or between two."""
    import torch

    from rdnet_mm.analysis import cka as measure
    from rdnet_mm.data.inputs import find_images
    from rdnet_mm.experiments.features import layer_grams, load_network

    names, paths = args.models, find_images(args.images)
    if not len(args.weights) <= len(names) <= 2:
        raise UserError('Give one or two models, and at most one of --weights for each.')
    if min(len(paths), args.batch_size) < measure.SMALLEST_BATCH:
        raise UserError(f'CKA needs at least {measure.SMALLEST_BATCH} images in a batch.')
    models = list(map(load_network, names, args.configs, [*args.weights, None, None]))
    batches = layer_grams(models, paths, args.size, args.batch_size)
    first = next(batches)
    whole, split = measure.cka(map(torch.cat, chain([first], batches))), len(first[0])
    parts = list(zip(names, (slice(split), slice(split, None)), strict=False))
    pairs = [*zip(parts, parts, strict=True), *combinations(parts, 2)]  # within, then between
    panels = [(a, b, whole[rows, columns]) for (a, rows), (b, columns) in pairs]
    rows = [
        {
            'rows': a,
            'columns': b,
            'blocks': '{}×{}'.format(*m.shape),
            'mean CKA': float(m.nanmean()),
        }
        for a, b, m in panels
    ]
    matrices = [row | {'cka': m.tolist()} for row, (*_, m) in zip(rows, panels, strict=True)]
    _report(args, rows, matrices)
    measure.plot_cka(args.figure, panels)


def resolution(args: Namespace) -> None:
    """A classifier's accuracy, latency and memory against the size of its input."""
    from rdnet_mm.drawing.charts import plot_columns
    from rdnet_mm.experiments.features import at_resolution

    cfg, model = _network(args)
    rows = [at_resolution(cfg, model, size) for size in args.sizes]
    _report(args, rows, rows)
    plot_columns(args.figure, rows)


def robustness(args: Namespace) -> None:
    """An ImageNet classifier's top-1 on ImageNet-V2, -A, -R, -Sketch and ObjectNet."""
    from rdnet_mm.data.shifts import read_shift
    from rdnet_mm.drawing.charts import plot_bars
    from rdnet_mm.experiments.features import shifted_accuracy

    titles = {'imagenet': 'ImageNet', **SHIFTS}
    sets = {title: read_shift(n, vars(args)[n]) for n, title in titles.items() if vars(args)[n]}
    if not sets:
        raise UserError(f'Give the folder of at least one set: --{", --".join(titles)}.')
    cfg, model = _network(args)
    scores = {title: shifted_accuracy(cfg, model, s, args.batch_size) for title, s in sets.items()}
    if shifted := [scores[title] for title in SHIFTS.values() if title in scores]:
        # Only the mean of all five compares with the paper's.
        title = 'Avg shift' if len(shifted) == len(SHIFTS) else f'Mean of {len(shifted)}'
        scores[title] = mean(shifted)
    _report(args, [scores], scores)
    plot_bars(args.figure, scores, 'top-1 (%)')


def diversity(args: Namespace) -> None:
    """Strength and correlation of an LCFHead's sub-networks, and a t-SNE of their features."""
    from rdnet_mm.analysis import diversity as measure
    from rdnet_mm.experiments.features import subnet_outputs

    margins, accuracy, features = subnet_outputs(*_network(args), args.points)
    table = {'top1': accuracy, **measure.diversity(margins)}
    _report(args, [table], table)
    title = f'strength {table["strength"]:.2f}, correlation {table["correlation"]:.2f}'
    measure.plot_tsne(args.figure, features.numpy(), title)


def _network(args: Namespace) -> tuple[Any, Any]:
    from rdnet_mm.experiments.features import load_network

    return args.configs[0], load_network(args.model, args.configs[0], args.checkpoint)


def _report(args: Namespace, rows: Sequence[Mapping[str, Any]], details: object) -> None:
    """Print `rows` as a table, and write `details` as JSON, in which NaN is null."""
    lines = [list(rows[0])]
    lines += [
        [f'{v:.4g}' if isinstance(v, float) else str(v) for v in row.values()] for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print(*map(str.rjust, line, widths), sep='  ')
    finite = json.loads(json.dumps(details), parse_constant=lambda _: None)
    args.figure.with_suffix('.json').write_text(json.dumps(finite))
