"""Write a config for a folder of labelled images, in any of the usual layouts."""

import shlex
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from rdnet_mm.cli.common import add_writing_arguments, load_plugin, positive
from rdnet_mm.compat.noise import quiet
from rdnet_mm.errors import UserError
from rdnet_mm.outputs import Outputs
from rdnet_mm.tasks import TASKS, task_named


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add('data', metavar='DATA_DIR', type=Path)
    add_writing_arguments(parser)
    add('--task', choices=TASKS, help='the task, if it cannot be told from the folder')
    add('--classes', nargs='+', metavar='NAME', help='in order; for masks also NAME=VALUE')
    add('--ignore-label', nargs='+', metavar='VALUE', help='mask values with no class, or none')
    add('--ignore-exif', action='store_true', help='the labels ignore EXIF rotation')
    add('--skip-unlabelled', action='store_true', help='leave out any files with no label')
    add('--crowds', choices=('ignored', 'objects'), help="what COCO's `iscrowd` marks")
    add('--scale', choices=('fit', 'native'), help='resize the images, or crop and tile them')
    add('--seed', type=int, default=0, help='for the validation split, if the folder has none')
    add = parser.add_argument_group('training', 'Each default follows from the data.').add_argument
    add('--size', type=_size, metavar='N', help="the side of a crop, or a detector's short side")
    add('--epochs', type=positive, metavar='N', help='the length of the schedule')
    add('--loss', choices=('ce', 'ce+dice'), help='for segmentation')
    add('--class-weights', choices=('auto', 'none'), help='weight rare classes more in the loss')
    add('--patience', type=positive, metavar='N', help='stop after N epochs with no better score')
    add('--tensorboard', action='store_true', help='also log to TensorBoard')


def _size(text: str) -> int:
    if positive(text) % 32:
        raise ArgumentTypeError(f"{text} is not a multiple of 32, the backbone's largest stride")
    return int(text)


def run(args: Namespace) -> None:
    load_plugin()
    from rdnet_mm.authoring.inputs import choose_inputs
    from rdnet_mm.authoring.new import config_for, earlier_draw
    from rdnet_mm.cfg.write import check_new_file, write_config
    from rdnet_mm.data.formats.mask_classes import parse_value
    from rdnet_mm.data.survey import Hints, survey
    from rdnet_mm.data.survey.report import describe
    from rdnet_mm.engine.check import build_datasets, check_data, draw_samples
    from rdnet_mm.tasks.recipe import Choices

    root, sheet = args.data.expanduser().absolute(), args.out.with_suffix('.samples.png')
    check_new_file(args.out)
    if args.out.resolve().is_relative_to(root.resolve()):
        raise UserError(f'{args.out} is inside the data folder, where nothing is ever written.')
    outputs = Outputs('new', files=[args.out, sheet], inputs=[root], overwrite=args.overwrite)
    ignored = args.ignore_label and [parse_value(v) for v in args.ignore_label if v != 'none']
    flags = args.ignore_exif, args.skip_unlabelled, args.seed, args.crowds, earlier_draw(args.out)
    found = survey(root, Hints(args.task, args.classes, ignored, *flags))
    task = task_named(found.task)
    print(*describe(found, root, task.title), sep='\n')
    inputs, reasons = choose_inputs(found, task.recipe, root, args.scale)
    for line in reasons:
        print(line)
    inputs = replace(inputs, size=args.size)
    choices = Choices(args.epochs, args.loss, args.class_weights, args.patience, args.tensorboard)

    def prove(cfg: Any) -> None:
        datasets = build_datasets(cfg, ('train', 'val'))
        check_data(cfg, datasets)
        draw_samples(datasets['train'], sheet)

    with outputs, quiet():
        cfg, summary = config_for(
            found, task.recipe, inputs, root, args.backbone, args.ignore_exif, choices
        )
        base = task.recipe.base_config(found)
        write_config(args.out, 'Written by `rdnet-mm new`.', [base], cfg, prove)
    print(f'Recipe: {cfg.model.type} with {args.backbone}; {summary}')
    print(f'\nWrote {args.out}. Check the labels in {sheet}, then run')
    print(f'  rdnet-mm train {shlex.quote(str(args.out))}')
