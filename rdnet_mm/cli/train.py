"""Train a model. The toolbox follows from the config."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from rdnet_mm.cli.common import add_run_arguments, build_runner, load_run_config, positive
from rdnet_mm.errors import UserError
from rdnet_mm.outputs import add_overwrite_argument

if TYPE_CHECKING:
    from mmengine.config import Config


def add_arguments(parser: ArgumentParser) -> None:
    add_run_arguments(parser)
    add = parser.add_argument
    add('--pretrained', metavar='SOURCE', help="the backbone's weights: hf://…, URL, path or none")
    add(
        '--resume',
        nargs='?',
        const='auto',
        metavar='CHECKPOINT',
        help='continue from a checkpoint (default: the latest in the work folder)',
    )
    add(
        '--batch-size',
        type=_positive_or_auto,
        metavar='N|auto',
        help='the largest micro-batch on each device; auto takes as many images as fit on a GPU',
    )
    add('--total-batch', type=positive, metavar='N', help='images per step; scales the lr')
    add('--max-iters', type=positive, metavar='N', help='steps to run; rescales the schedule')
    add('--auto-scale-lr', action='store_true', help='scale the lr instead of accumulating')
    add('--no-validate', action='store_true', help='do not evaluate during training')
    add('--no-persistent-workers', action='store_true', help='restart data workers each epoch')
    add('--compile', action='store_true', help='torch.compile the model, block by block')
    add_overwrite_argument(parser)
    precision = parser.add_mutually_exclusive_group().add_argument
    precision('--amp', action='store_true', help='mixed precision, on a GPU or a CPU with bfloat16')
    precision('--no-amp', action='store_true', help='float32')


def run(args: Namespace) -> None:
    cfg = load_run_config(args)
    from mmengine.device import get_device

    from rdnet_mm.cfg import overrides
    from rdnet_mm.compat.rank_exit import leave_ranks
    from rdnet_mm.engine.optim.wrapper import cpu_has_bfloat16
    from rdnet_mm.engine.options import set_loader_defaults
    from rdnet_mm.engine.training.signals import Stopped

    if not cfg.get('train_cfg'):
        raise UserError(f'{args.config} has no `train_cfg`, so it can only be tested.')
    if args.no_validate:
        cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
    if args.pretrained:
        overrides.set_pretrained(cfg, args.pretrained)
    if args.resume:
        own = args.resume == 'auto' or Path(args.resume).resolve() == Path(cfg.work_dir).resolve()
        overrides.set_resume(cfg, None if own else args.resume)
    if args.amp or args.no_amp:
        overrides.set_amp(cfg, args.amp)
    if args.amp and get_device() == 'cpu' and cpu_has_bfloat16():
        cfg.optim_wrapper.update(type='AutoAmpOptimWrapper', dtype='bfloat16')
    if args.compile:
        cfg.compile_blocks = True
    if args.auto_scale_lr:
        if 'base_batch_size' not in (cfg.get('auto_scale_lr') or {}):
            raise UserError('--auto-scale-lr needs `auto_scale_lr.base_batch_size` in the config.')
        cfg.auto_scale_lr.enable = True
    if args.max_iters:
        cfg.max_steps = args.max_iters
    _set_batch(cfg, args)
    set_loader_defaults(cfg, not args.no_pin_memory, not args.no_persistent_workers)
    stopped_by = None
    try:
        _train(cfg, args.overwrite)
    except Stopped as stop:
        stopped_by = stop.number  # the exception itself would keep the runner alive
    leave_ranks()
    if stopped_by:
        raise Stopped(stopped_by)


def _train(cfg: 'Config', overwrite: bool) -> None:
    runner = build_runner(cfg, ('train', 'val'))
    runner.overwrite = overwrite
    runner.train()


def _positive_or_auto(text: str) -> int | str:
    return text if text == 'auto' else positive(text)


def _set_batch(cfg: 'Config', args: Namespace) -> None:
    from rdnet_mm.cfg import overrides

    size, loader = args.batch_size, cfg.train_dataloader
    # What the command line states is never automatic, even if it equals the default.
    stated = {option.partition('=')[0] for option in args.cfg_options}
    stated |= {'train_dataloader.batch_size'} if size else set()
    automatic = cfg.get('auto_loader') or {}
    automatic = {k: v for k, v in automatic.items() if f'train_dataloader.{k}' not in stated}
    if size == 'auto':
        if (cfg.get('auto_scale_lr') or {}).get('enable'):
            raise UserError(
                '--batch-size auto needs a total batch, which --auto-scale-lr turns off. Use one.'
            )
        size = automatic['batch_size'] = loader.batch_size
    if automatic or 'auto_loader' in cfg:
        cfg.auto_loader = automatic
    overrides.set_batch(cfg, _ranks(cfg.launcher), size, args.total_batch)


def _ranks(launcher: str) -> int:
    variable = {'pytorch': 'WORLD_SIZE', 'slurm': 'SLURM_NTASKS', 'mpi': 'OMPI_COMM_WORLD_SIZE'}
    if launcher == 'none':
        return 1
    if variable[launcher] not in os.environ:
        raise UserError(f'--launcher {launcher} is for the scripts in tools/, which start ranks.')
    return int(os.environ[variable[launcher]])
