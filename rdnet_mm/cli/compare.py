"""Train several backbones on one config's data and recipe, and compare their accuracy and cost."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from rdnet_mm.cli.common import add_config_arguments, backbone_options, load_config, positive
from rdnet_mm.outputs import add_overwrite_argument
from rdnet_mm.weights.backbones import KEEP


def add_arguments(parser: ArgumentParser) -> None:
    add_config_arguments(parser)
    add = parser.add_argument
    names = f"each is timm/NAME, one of ours such as rdnet_t, or {KEEP} for the config's own"
    backbone = backbone_options(KEEP)['type']
    add('--backbones', nargs='+', required=True, type=backbone, metavar='NAME', help=names)
    add('--out', type=Path, required=True, metavar='DIR', help='for the runs and the results')
    add('--seeds', type=positive, default=3, metavar='N', help='runs of each (default: 3)')
    add('--max-iters', type=positive, metavar='N', help='steps in a run; rescales the schedule')
    add('--metric', metavar='NAME', help="the score to compare (default: the config's save_best)")
    add('--data-root', metavar='DIR', help="the data set's folder")
    add('--no-pretrained', action='store_true', help='start every backbone from random weights')
    add_overwrite_argument(parser)


def run(args: Namespace) -> None:
    cfg = load_config(args.config, args.cfg_options, args.data_root)
    from rdnet_mm.cfg.overrides import check_evaluators
    from rdnet_mm.experiments.compare import prepare, train_all
    from rdnet_mm.experiments.comparison_report import report

    check_evaluators(cfg, args.cfg_options)
    if args.max_iters:
        cfg.max_steps = args.max_iters
    candidates = prepare(cfg, args.backbones, args.out, not args.no_pretrained, args.overwrite)
    train_all(candidates, args.seeds)
    print(f'\n{report(candidates, args.seeds, args.metric, args.out)}')
