"""Score a checkpoint on the config's test set."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING

from rdnet_mm.cli import common
from rdnet_mm.data.files import printable
from rdnet_mm.errors import UserError
from rdnet_mm.outputs import Outputs, add_overwrite_argument

if TYPE_CHECKING:
    from mmengine.config import Config


def add_arguments(parser: ArgumentParser) -> None:
    common.add_run_arguments(parser)
    add = parser.add_argument
    add('checkpoint', metavar='CHECKPOINT', help=common.CHECKPOINT_HELP)
    add('--split', choices=['val', 'test', 'all'], help="default: the config's test set")
    add('--tta', action='store_true', help='average over test-time augmentations')
    add('--amp', action='store_true', help='mixed precision')
    add('--out', help='save predictions: a folder of masks for mmseg, otherwise a .pkl file')
    add('--out-item', choices=['pred', 'metrics'], help='what --out holds (default: pred)')
    add('--show-dir', metavar='DIR', help='draw the predictions into this folder')
    add('--show', action='store_true', help='show the predictions in a window')
    add('--wait-time', type=float, default=2, metavar='SECONDS', help='how long --show waits')
    add('--interval', type=common.positive, default=1, metavar='N', help='draw every Nth sample')
    add_overwrite_argument(parser)


def run(args: Namespace) -> None:
    if args.out_item and not args.out:
        raise UserError('--out-item needs --out.')
    metrics_file = args.out if args.out_item == 'metrics' else None
    if metrics_file and Path(args.out).suffix not in ('.json', '.yaml', '.yml', '.pkl', '.pickle'):
        raise UserError(f'--out {args.out} must be a .json, .yaml or .pkl file.')
    if args.out and args.show_dir and Path(args.out).resolve() == Path(args.show_dir).resolve():
        raise UserError('--out and --show-dir must differ: a mask and a picture have one name.')
    given = common.load_run_config(args)
    import mmengine
    from mmengine.dist import is_main_process

    from rdnet_mm.cfg.inputs import config_inputs, searched_folders
    from rdnet_mm.cfg.walk import plain
    from rdnet_mm.compat.rank_exit import leave_ranks
    from rdnet_mm.engine.checkpoints import load
    from rdnet_mm.engine.evaluation import result_files, splits

    cfg = _with_flags(given, args)
    files, folders = result_files.written_by_test(cfg)
    outputs = Outputs(
        'test',
        files=[*files, metrics_file] if metrics_file else files,
        folders=folders,
        inputs=(path for config in (given, cfg) for path in config_inputs(config)),
        searched=searched_folders(given),
        overwrite=args.overwrite,
    )
    with outputs, result_files.names_as_text():
        runner = common.build_runner(cfg, ('test',))
        metrics = runner.test()
        if is_main_process():
            images = splits.describe(cfg, runner.test_dataloader.dataset, args.split)
            runner.logger.info(printable(f'Scored {cfg.load_from} on {images}.'))
            if cfg.load_from != args.checkpoint:
                for best in load.best_beside(Path(cfg.load_from)):
                    runner.logger.info(f'That is the last checkpoint. The best one is {best}.')
            if metrics_file:
                mmengine.dump(plain(metrics), metrics_file)
        del runner  # it would keep the process group alive
        leave_ranks()


def _with_flags(given: Config, args: Namespace) -> Config:
    from rdnet_mm.engine import options
    from rdnet_mm.engine.evaluation import splits
    from rdnet_mm.weights.sources import fetch

    cfg = deepcopy(given)
    if not (cfg.get('test_dataloader') or args.split == 'val'):
        raise UserError('The config has no `test_dataloader`.')
    is_folder = Path(args.checkpoint).expanduser().is_dir()
    cfg.load_from = str(fetch(args.checkpoint)) if is_folder else args.checkpoint
    cfg.resume = False
    if args.split:
        splits.set_split(cfg, args.split)
    if args.amp:
        cfg.test_cfg.fp16 = True
    if args.show or args.show_dir:
        options.enable_drawing(cfg, args.show_dir, args.show, args.wait_time, args.interval)
    if args.tta:
        options.enable_tta(cfg)
    if args.out and args.out_item != 'metrics':
        options.keep_predictions(cfg, args.out)
    options.set_loader_defaults(cfg, not args.no_pin_memory)
    return cfg
