"""Run a checkpoint on images, and write overlays and results that other tools read."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from rdnet_mm.cli.common import add_checkpoint_arguments, load_config, positive
from rdnet_mm.errors import UserError
from rdnet_mm.outputs import Outputs, add_overwrite_argument, earlier_results


def add_arguments(parser: ArgumentParser) -> None:
    add_checkpoint_arguments(parser)
    add = parser.add_argument
    add('inputs', nargs='+', metavar='INPUT', help='image files, folders or globs')
    add('--out', type=Path, required=True, metavar='DIR')
    add('--batch-size', type=positive, metavar='N', help='the largest batch of same-sized images')
    add('--min-score', type=float, default=0.3, help='the lowest score to draw (default: 0.3)')
    add('--top', type=positive, default=5, metavar='K', help="a classifier's classes (default: 5)")
    add_overwrite_argument(parser)


def run(args: Namespace) -> None:
    cfg = load_config(args.config, args.cfg_options)
    from rdnet_mm.cfg.inputs import config_inputs, searched_folders
    from rdnet_mm.engine.error_messages import explained
    from rdnet_mm.engine.prediction_files import save_predictions
    from rdnet_mm.engine.predictor import Predictor

    folders = [(args.out / name).resolve() for name in ('overlays', 'masks')]
    images = _images(args.inputs, folders)
    outputs = Outputs(
        'predict',
        files=[args.out / 'results.json', args.out / 'predicted_images.json'],
        folders=folders,
        inputs=chain(images, config_inputs(cfg, args.checkpoint)),
        searched=searched_folders(cfg),
        overwrite=args.overwrite,
    )
    with outputs, explained(training=False):
        predictor = Predictor(cfg, args.checkpoint, args.batch_size, args.top)
        errors = save_predictions(predictor, images, args.out, args.min_score)
    print(f'Wrote the results of {len(images) - len(errors):,} image(s) in {args.out}')
    if errors:
        print(*errors, sep='\n', file=sys.stderr)
        raise UserError(f'{len(errors):,} of {len(images):,} images could not be read.')


def _images(inputs: Sequence[str], folders: Sequence[Path]) -> list[Path]:
    """The images in `inputs`, without earlier results in `folders` unless those were named."""
    from rdnet_mm.data.inputs import find_images

    images = find_images(inputs)
    asked = any(Path(given).resolve().is_relative_to(f) for given in inputs for f in folders)
    earlier = {file for folder in folders for file in earlier_results('predict', folder)}
    if asked or not earlier:
        return images
    # If nothing else is left, the earlier results are the inputs, and so are refused.
    return [image for image in images if image.resolve() not in earlier] or images
