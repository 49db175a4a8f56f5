"""Train a model. The toolbox follows from the config."""

import os
import sys
from argparse import ArgumentParser, Namespace

from rdnet_mm.cli.common import add_run_arguments, build_runner, load_run_config, positive
from rdnet_mm.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    add_run_arguments(parser)
    add = parser.add_argument
    add('--pretrained', metavar='SOURCE', help="the backbone's weights: hf://…, URL, path or none")
    add(
        '--resume',
        nargs='?',
        const='auto',
        metavar='CHECKPOINT',
        help='go on from a checkpoint (default: the latest in the work folder)',
    )
    add('--batch-size', type=positive, metavar='N', help='the most images on a device at once')
    add('--total-batch', type=positive, metavar='N', help='images per step; scales the lr')
    add('--max-iters', type=positive, metavar='N', help='steps to run; the schedule is fitted')
    add('--auto-scale-lr', action='store_true', help='scale the lr instead of accumulating')
    add('--no-validate', action='store_true', help='do not evaluate during training')
    add('--no-persistent-workers', action='store_true', help='restart data workers each epoch')
    precision = parser.add_mutually_exclusive_group().add_argument
    precision('--amp', action='store_true', help='mixed precision on a GPU')
    precision('--no-amp', action='store_true', help='float32')


def run(args: Namespace) -> None:
    cfg = load_run_config(args)
    from rdnet_mm.compat.rank_exit import leave_ranks
    from rdnet_mm.engine import overrides
    from rdnet_mm.engine.signals import Stopped

    if not cfg.get('train_cfg'):
        raise UserError(f'{args.config} has no `train_cfg`, so it can only be tested.')
    if args.no_validate:
        cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
    if args.pretrained:
        overrides.set_pretrained(cfg, args.pretrained)
    if args.resume:
        overrides.set_resume(cfg, None if args.resume == 'auto' else args.resume)
    if args.amp or args.no_amp:
        overrides.set_amp(cfg, args.amp)
    if args.auto_scale_lr:
        if 'base_batch_size' not in (cfg.get('auto_scale_lr') or {}):
            raise UserError('--auto-scale-lr needs `auto_scale_lr.base_batch_size` in the config.')
        cfg.auto_scale_lr.enable = True
    if args.max_iters:
        cfg.max_steps = args.max_iters
    overrides.set_batch(cfg, _ranks(cfg.launcher), args.batch_size, args.total_batch)
    overrides.set_loader_defaults(cfg, not args.no_pin_memory, not args.no_persistent_workers)
    status = None
    try:
        build_runner(cfg, ('train', 'val')).train()
    except Stopped as stop:
        status = stop.code  # the exception itself would keep the runner alive
    leave_ranks()
    if status:
        sys.exit(status)


def _ranks(launcher: str) -> int:
    variable = {'pytorch': 'WORLD_SIZE', 'slurm': 'SLURM_NTASKS', 'mpi': 'OMPI_COMM_WORLD_SIZE'}
    if launcher == 'none':
        return 1
    if variable[launcher] not in os.environ:
        raise UserError(f'--launcher {launcher} is for the scripts in tools/, which start ranks.')
    return int(os.environ[variable[launcher]])
