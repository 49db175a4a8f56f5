"""Run a checkpoint on images, and write overlays and results that other tools read."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from rdnet_mm.cli.common import add_checkpoint_arguments, load_config, positive
from rdnet_mm.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    add_checkpoint_arguments(parser)
    add = parser.add_argument
    add('inputs', nargs='+', metavar='INPUT', help='image files, folders or globs')
    add('--out', type=Path, required=True, metavar='DIR')
    add('--batch-size', type=positive, metavar='N', help='the most images of one shape at once')
    add('--min-score', type=float, default=0.3, help='of the instances drawn (default: 0.3)')
    add('--top', type=positive, default=5, metavar='K', help="a classifier's classes (default: 5)")


def run(args: Namespace) -> None:
    cfg = load_config(args.config, args.cfg_options)
    from rdnet_mm.engine.explaining import explained
    from rdnet_mm.engine.predictor import Predictor
    from rdnet_mm.engine.reporting import images_for, save_predictions

    images = images_for(args.inputs, args.out)
    with explained(training=False):
        predictor = Predictor(cfg, args.checkpoint, args.batch_size, args.top)
        errors = save_predictions(predictor, images, args.out, args.min_score)
    print(f'Wrote the results of {len(images) - len(errors):,} image(s) in {args.out}')
    if errors:
        print(*errors, sep='\n', file=sys.stderr)
        raise UserError(f'{len(errors):,} of {len(images):,} images could not be read.')
