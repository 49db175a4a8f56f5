"""Run a trained model on images or videos, and write overlays and results that other tools read."""

import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from math import inf
from pathlib import Path

from rdnet_mm.cli.common import load_plugin, positive
from rdnet_mm.cli.models import Model, add_model_arguments
from rdnet_mm.errors import UserError
from rdnet_mm.outputs import RECORD, Outputs, add_overwrite_argument, earlier_results

_PICTURE_FOLDERS = 'overlays', 'masks'


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser, 'INPUT [INPUT ...] --out DIR')
    add = parser.add_argument
    inputs = add('inputs', nargs='+', metavar='INPUT', help='images, videos, folders or globs')
    inputs.required = False  # with no config, `second` is the first input
    add('--out', type=Path, required=True, metavar='DIR')
    add(
        '--scale',
        type=_scale,
        metavar='fit|native|FACTOR',
        help='resize each image to the training size, or tile it at the scale of the training '
        "images, or at FACTOR times its size (default: as the config's test set)",
    )
    add('--batch-size', type=positive, metavar='N', help='the largest batch of same-sized images')
    add('--min-score', type=_score, default=0.3, help='the lowest score to draw (default: 0.3)')
    add('--top', type=positive, default=5, metavar='K', help="a classifier's classes (default: 5)")
    add_overwrite_argument(parser)


def _scale(text: str) -> str | float:
    with suppress(ValueError):
        if text in ('fit', 'native') or 0 < float(text) < inf:
            return text if text.isalpha() else float(text)
    raise ArgumentTypeError(f'{text!r} is not fit, native or a positive number')


def _score(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise ArgumentTypeError(f'{text!r} is not a score from 0 to 1, such as 0.5 for 50%')


def run(args: Namespace) -> None:
    model, inputs = Model.split([args.first, args.second, *(args.inputs or ())], args.cfg_options)
    if not inputs:
        taken = f'{model.config} is taken for a config, so there' if model.config else 'There'
        raise UserError(f'{taken} is no INPUT after the model {model.source}.')
    load_plugin()
    from mmengine.config import Config

    from rdnet_mm.cfg.inputs import config_inputs, searched_folders
    from rdnet_mm.data.files import printable
    from rdnet_mm.data.videos import is_video, pyav
    from rdnet_mm.engine.error_messages import explained
    from rdnet_mm.engine.prediction_files import save_predictions

    cfg = Config() if model.is_onnx else model.cfg
    folders = [(args.out / name).resolve() for name in _PICTURE_FOLDERS]
    files = _files(inputs, folders)
    if any(map(is_video, files)):
        pyav()  # so that a missing package is reported before any work
        folders.append((args.out / 'frame_results').resolve())
    outputs = Outputs(
        'predict',
        files=[args.out / 'results.json', args.out / 'predicted_images.json'],
        folders=folders,
        inputs=chain(files, config_inputs(cfg, model.source)),
        searched=searched_folders(cfg),
        overwrite=args.overwrite,
    )
    with outputs, explained(training=False):
        predictor = model.predictor(args.batch_size, args.top, args.scale)
        errors = save_predictions(predictor, files, args.out, args.min_score)
    print(printable(f'Wrote the results of {len(files) - len(errors):,} file(s) in {args.out}'))
    if errors:
        print(*map(printable, errors), sep='\n', file=sys.stderr)
        raise UserError(f'{len(errors):,} of {len(files):,} files could not be read.')


def _files(inputs: Sequence[str], folders: Sequence[Path]) -> list[Path]:
    """The files in `inputs`, without the pictures of earlier runs unless those were named."""
    from rdnet_mm.data.inputs import find_inputs

    asked = any(Path(given).resolve().is_relative_to(f) for given in inputs for f in folders)
    records = (r for given in inputs for r in Path(given).expanduser().resolve().rglob(RECORD))
    below = [record.parent / name for record in records for name in _PICTURE_FOLDERS]
    avoided = below if asked else [*below, *folders]
    return find_inputs(inputs, {file for f in avoided for file in earlier_results('predict', f)})
