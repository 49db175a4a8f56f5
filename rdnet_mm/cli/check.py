"""Read all of a config's data, and report the classes' counts and every problem."""

from argparse import ArgumentParser, Namespace

from rdnet_mm.cli.common import add_config_arguments, load_config
from rdnet_mm.errors import UserError
from rdnet_mm.tasks import find_task


def add_arguments(parser: ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument('--data-root', metavar='DIR', help="the data set's folder")


def run(args: Namespace) -> None:
    cfg = load_config(args.config, args.cfg_options, args.data_root)
    from rdnet_mm.data.files import printable
    from rdnet_mm.data.overlaps import find_overlaps
    from rdnet_mm.data.survey.report import describe_folders, describe_left_out
    from rdnet_mm.engine.check import build_datasets, distinct_splits, inspect_data
    from rdnet_mm.tasks.dataset_check import left_out_of

    datasets = build_datasets(cfg, distinct_splits(cfg))
    findings, problems = inspect_data(cfg, datasets, whole=True)

    names = dict(enumerate(next(iter(datasets.values())).metainfo.get('classes') or ()))
    unit = task.unit if (task := find_task(cfg)) else 'Labels'
    print(f'{unit} by class', ''.join(f'{split:>15}' for split in findings), sep='\n')
    for label in sorted(set(names).union(*(found.counts for found in findings.values()))):
        counts = ''.join(f'{found.counts[label]:15,}' for found in findings.values())
        print(f'{counts}  {names.get(label, label)}')
    files = {split: list(found.files) for split, found in findings.items()}
    labelled = (item for found in findings.values() for item in found.files.items())
    classes = {file: str(names.get(label, label)) for file, label in labelled if label is not None}
    left_out = left_out_of(datasets.values())
    overlaps = find_overlaps(files, classes=classes)
    print('', *describe_folders(files), *describe_left_out(left_out), *overlaps, sep='\n')
    images = sum(found.images for found in findings.values())
    if problems:
        print('', *map(printable, problems), sep='\n')
        raise UserError(f'{len(problems):,} problem(s) in {images:,} images.')
    if overlaps or left_out:
        print(f'\nAll {images:,} images can be used, but see the notes above.')
    else:
        print(f'\nRead {images:,} images and found no problem.')
