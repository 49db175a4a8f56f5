"""The papers' analyses of a trained model, each as a table, JSON and a figure."""

import json
from argparse import ArgumentParser, Namespace
from math import isnan
from pathlib import Path

from rdnet_mm.cli.common import add_config_arguments, load_config, positive


def add_arguments(parser: ArgumentParser) -> None:
    analyses = parser.add_subparsers(title='analyses', metavar='ANALYSIS', required=True)
    command = analyses.add_parser('diversity', help=diversity.__doc__)
    command.set_defaults(analysis=diversity)
    add_config_arguments(command)
    add = command.add_argument
    add('checkpoint', metavar='CHECKPOINT')
    add('--data-root', metavar='DIR', help="the data set's folder")
    add('--out', type=Path, default='work_dirs/analysis', metavar='DIR', help='for the results')
    add('--points', type=positive, default=500, metavar='N', help='images in the t-SNE')


def run(args: Namespace) -> None:
    args.analysis(args)


def diversity(args: Namespace) -> None:
    """Strength and correlation of an LCFHead's sub-networks, and a t-SNE of their features."""
    from rdnet_mm.compat.packages import require_extra

    require_extra('analysis', 'sklearn')
    cfg = load_config(args.config, args.cfg_options)
    from rdnet_mm.analysis import diversity as measures
    from rdnet_mm.engine.overrides import set_data_root
    from rdnet_mm.engine.probing import subnet_outputs

    if args.data_root:
        set_data_root(cfg, args.data_root)
    margins, accuracy, features = subnet_outputs(cfg, args.checkpoint, args.points)
    table = {'top1': accuracy, **measures.diversity(margins)}
    for name, value in table.items():
        print(f'{name:12}{value:8.3f}')
    args.out.mkdir(parents=True, exist_ok=True)
    numbers = {name: None if isnan(value) else value for name, value in table.items()}
    (args.out / 'diversity.json').write_text(json.dumps(numbers, indent=2))
    title = f'strength {table["strength"]:.2f}, correlation {table["correlation"]:.2f}'
    measures.plot_tsne(args.out / 'diversity.png', features.numpy(), title)
    print(f'Wrote diversity.json and diversity.png in {args.out}')
