"""Train random networks with additive and with concatenating shortcuts, and compare them."""

import json
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from filelock import FileLock

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from projects.common import RESULTS, base_parser, class_folders, run_script, save_figure, save_json
from projects.randnet import summary
from projects.randnet.spaces import SHORTCUTS, SPACES, Space, Trial, draw_trial
from rdnet_mm.cli.common import load_plugin, positive
from rdnet_mm.errors import UserError
from rdnet_mm.outputs import Outputs

COMMAND = 'randnet'
FIGURE = 'cumulative_error.png'
#: The settings that all of a study's networks share.
STUDY = 'study.json'
#: Written in a network's work folder once it has been trained.
RESULT = 'result.json'


def build_parser() -> ArgumentParser:
    quick = 'six tiny networks, for one epoch each'
    parser = base_parser(__doc__, 'has train/CLASS/ and val/CLASS/', quick)
    add = parser.add_argument
    add('--space', choices=SPACES, help='default: A, or mini with --quick')
    add('--networks', type=positive, metavar='N', help="of each shortcut (default: the paper's)")
    add('--epochs', type=positive, metavar='N', help="default: the space's")
    add('--seed', type=int, default=0, metavar='N', help='decides the networks and their training')
    add('--jobs', type=positive, default=1, metavar='N', help='how many jobs share the study')
    add('--job', type=int, default=0, metavar='I', help='which of them this is, from 0')
    return parser


def main(argv: Sequence[str]) -> None:
    args = build_parser().parse_args(argv)
    if not 0 <= args.job < args.jobs:
        raise UserError(f'--job {args.job} must be from 0 to {args.jobs - 1}. Check --jobs.')
    name = args.space or ('mini' if args.quick else 'A')
    space = replace(SPACES[name], epochs=args.epochs or SPACES[name].epochs)
    per_variant = 1 if args.quick else 600 if space.augmented else 200
    networks = args.networks or per_variant * len(space.variants)

    data, out = args.data.resolve(), args.out
    training, validation = class_folders(data / 'train'), class_folders(data / 'val')
    study = {
        'space': name,
        'epochs': space.epochs,
        'seed': args.seed,
        'classes': sorted(set(training.values())),
        'images': [len(training), len(validation)],
    }
    files = [out / RESULTS, out / FIGURE, out / STUDY]
    Outputs(COMMAND, files=files, inputs=[data], searched=[data], overwrite=args.overwrite)
    out.mkdir(parents=True, exist_ok=True)
    lock = FileLock(out / '.lock')  # the jobs share these files
    with lock:
        join_study(out / STUDY, study)

    # The shortcuts alternate, so that a study that stops early has as many of each.
    for index in range(args.job, networks, args.jobs):
        for shortcut in SHORTCUTS:
            trial = draw_trial(space, args.seed, shortcut, index)
            folder = out / 'networks' / trial.name
            if not (folder / RESULT).exists():
                train_trial(trial, space, data, study['classes'], folder)

    with lock:
        finished = sorted(out.glob(f'networks/*/{RESULT}'))
        results = [json.loads(path.read_bytes()) for path in finished]
        scored, diverged = summary.split_diverged(results)
        summaries = summary.summarise(scored, space.variants)
        report = {'study': study, 'summary': summaries, 'diverged': diverged, 'networks': results}
        save_json(COMMAND, out / RESULTS, report)
        save_figure(COMMAND, out / FIGURE, summary.draw(scored, summaries, name))
    too_few = 'A comparison needs two or more networks of each shortcut.'
    print(summary.table(summaries) if summaries else too_few)
    if any(diverged.values()):
        counts = ', '.join(f'{count} {shortcut}' for shortcut, count in diverged.items())
        print(f'The table and the plot leave out the networks that diverged: {counts}.')
    print(f'Wrote {RESULTS} and {FIGURE} in {out}, from the {len(results)} networks trained there.')


def join_study(path: Path, study: dict[str, Any]) -> None:
    """Record the study's settings. Refuse to mix its networks with those of another study."""
    if path.exists() and any(path.parent.glob('networks/*')):
        for name, value in json.loads(path.read_bytes()).items():
            if study[name] != value:
                raise UserError(
                    f'{path.parent} holds a study with {name}={value}, not {study[name]}. '
                    'Continue it with the same flags and data, or use another --out.'
                )
    save_json(COMMAND, path, study)


def train_trial(
    trial: Trial, space: Space, data: Path, classes: Sequence[str], folder: Path
) -> None:
    """Train a network, or go on training it. Its result then takes the place of its weights."""
    load_plugin()
    from projects.randnet.recipe import top1_after_training, trial_config

    top1 = top1_after_training(trial_config(trial, space, data, classes), folder)
    parameters, macs = space.cost(trial.arch)
    result = {**asdict(trial), 'shortcut': trial.arch.shortcut}
    save_json(COMMAND, folder / RESULT, result | dict(parameters=parameters, macs=macs, top1=top1))
    for checkpoint in folder.glob('*.pth'):  # thousands of them would fill a disk
        checkpoint.unlink()


if __name__ == '__main__':
    run_script(main)
