"""Score a checkpoint on the config's test set."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from rdnet_mm.cli.common import (
    CHECKPOINT_HELP,
    add_run_arguments,
    build_runner,
    load_run_config,
    positive,
)
from rdnet_mm.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    add_run_arguments(parser)
    add = parser.add_argument
    add('checkpoint', metavar='CHECKPOINT', help=CHECKPOINT_HELP)
    add('--tta', action='store_true', help='average over test-time augmentations')
    add('--amp', action='store_true', help='mixed precision')
    add('--out', help='for predictions: a folder of masks (mmseg), or else a .pkl file')
    add('--out-item', choices=['pred', 'metrics'], help='what --out holds (default: pred)')
    add('--show-dir', metavar='DIR', help='draw the predictions into this folder')
    add('--show', action='store_true', help='show the predictions in a window')
    add('--wait-time', type=float, default=2, metavar='SECONDS', help='how long --show waits')
    add('--interval', type=positive, default=1, metavar='N', help='draw every Nth sample')


def run(args: Namespace) -> None:
    if args.out_item and not args.out:
        raise UserError('--out-item needs --out.')
    cfg = load_run_config(args)
    import mmengine
    from mmengine.dist import is_main_process

    from rdnet_mm.compat.rank_exit import leave_ranks
    from rdnet_mm.engine import overrides

    cfg.load_from, cfg.resume = args.checkpoint, False
    if args.amp:
        cfg.test_cfg.fp16 = True
    if args.show or args.show_dir:
        overrides.enable_drawing(cfg, args.show_dir, args.show, args.wait_time, args.interval)
    if args.tta:
        overrides.enable_tta(cfg)
    if args.out_item == 'metrics':
        if Path(args.out).suffix not in ('.json', '.yaml', '.yml', '.pkl', '.pickle'):
            raise UserError(f'--out {args.out} must be a .json, .yaml or .pkl file.')
    elif args.out:
        overrides.keep_predictions(cfg, args.out)
    overrides.set_loader_defaults(cfg, not args.no_pin_memory)
    metrics = build_runner(cfg, ('test',)).test()
    if args.out_item == 'metrics' and is_main_process():
        from rdnet_mm.engine.checkpoints import plain

        mmengine.dump(plain(metrics), args.out)
    leave_ranks()
