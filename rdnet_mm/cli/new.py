"""Write a config for a folder of labelled images: masks, COCO JSON, or a folder per class."""

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from rdnet_mm.cli.common import add_writing_arguments, load_plugin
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
    add('--skip-unlabelled', action='store_true', help='leave out images that have no mask')
    add('--crowds', choices=('ignored', 'objects'), help="what COCO's `iscrowd` marks")
    add('--seed', type=int, default=0, help='for the validation split, if the folder has none')


def run(args: Namespace) -> None:
    load_plugin()
    from rdnet_mm.authoring.new import config_for
    from rdnet_mm.cfg.write import check_new_file, write_config
    from rdnet_mm.data.formats.mask_classes import parse_value
    from rdnet_mm.data.survey import Hints, survey
    from rdnet_mm.engine.check import build_datasets, check_data, draw_samples

    root, sheet = args.data.expanduser().absolute(), args.out.with_suffix('.samples.png')
    check_new_file(args.out)
    if args.out.resolve().is_relative_to(root.resolve()):
        raise UserError(f'{args.out} is inside the data folder, where nothing is ever written.')
    outputs = Outputs('new', files=[args.out, sheet], inputs=[root], overwrite=args.overwrite)
    ignored = args.ignore_label and [parse_value(v) for v in args.ignore_label if v != 'none']
    flags = args.ignore_exif, args.skip_unlabelled, args.seed, args.crowds
    found = survey(root, Hints(args.task, args.classes, ignored, *flags))
    task = task_named(found.task)
    _describe(found, task.title)

    def prove(cfg: Any) -> None:
        datasets = build_datasets(cfg, ('train', 'val'))
        check_data(cfg, datasets)
        draw_samples(datasets['train'], sheet)

    with outputs, quiet():
        cfg, summary = config_for(found, task.recipe, root, args.backbone, args.ignore_exif)
        base = task.recipe.base_config(found)
        write_config(args.out, 'Written by `rdnet-mm new`.', [base], cfg, prove)
    print(f'Recipe: {cfg.model.type} with {args.backbone}; {summary}')
    print(f'\nWrote {args.out}. Check the labels in {sheet}, then run')
    print(f'  rdnet-mm train {shlex.quote(str(args.out))}')


def _describe(found: Any, title: str, most: int = 40) -> None:
    title = 'Instance segmentation' if found.has_masks else title
    source = f'its {found.val_source} split' if found.val_source else 'a seeded split'
    print(f'{title}: {found.images["train"]:,} training images')
    print(f'Validation: {found.images["val"]:,} images, from {source}')
    if 'test' in found.images:
        print(f'Test: {found.images["test"]:,} images, from its test split')
    else:
        print('Test: the validation images, since there is no other labelled split')
    print(f'{len(found.classes)} classes:')
    for label, (name, amount) in enumerate(zip(found.classes[:most], found.amounts, strict=False)):
        print(f'  {label:3}  {name}  ({amount})')
    if len(found.classes) > most:
        print(f'  and {len(found.classes) - most} more')
    for note in found.notes:
        print(note)
