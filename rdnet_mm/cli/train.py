"""Train a model. The toolbox follows from the config."""

from argparse import ArgumentParser, Namespace
from dataclasses import fields

from rdnet_mm.cli.common import (
    CHECKPOINT_HELP,
    add_run_arguments,
    load_run_config,
    positive,
)
from rdnet_mm.outputs import add_overwrite_argument


def add_arguments(parser: ArgumentParser) -> None:
    add_run_arguments(parser)
    add = parser.add_argument
    add('--pretrained', metavar='SOURCE', help="the backbone's weights: hf://…, URL, path or none")
    add(
        '--from',
        dest='from_checkpoint',
        metavar='CHECKPOINT',
        help=f'fine-tune a whole model: {CHECKPOINT_HELP}',
    )
    add('--seed', type=int, metavar='N', help="the run's seed (default: the config's, or random)")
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
    from rdnet_mm.engine.training.run import TrainFlags, train

    train(cfg, TrainFlags(**{flag.name: getattr(args, flag.name) for flag in fields(TrainFlags)}))


def _positive_or_auto(text: str) -> int | str:
    return text if text == 'auto' else positive(text)
