"""Train CLIP with an RDNet tower, and score it zero-shot. Other flags go to OpenCLIP's trainer."""

import os
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from open_clip import list_models
from open_clip_train.distributed import world_info_from_env
from open_clip_train.main import main as train
from open_clip_train.params import parse_args

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from projects.clip import cpu_ranks, tower  # noqa: F401
from projects.clip.classes import check_columns, write_captions, zero_shot_scores
from projects.common import RESULTS, base_parser, class_folders, run_script, save_figure, save_json
from rdnet_mm.compat.rank_exit import leave_ranks
from rdnet_mm.errors import UserError
from rdnet_mm.outputs import Outputs, write_result

COMMAND = 'clip'
FIGURE = 'zero_shot.png'
CAPTIONS = 'captions.tsv'
# OpenCLIP's flags. Those on the command line come after them, and so override them.
FULL = (
    '--model RDNet-B --precision amp_bf16 --batch-size 256 --epochs 32 --lr 1e-3 --wd 0.2 '
    '--warmup 10000 --grad-clip-norm 5 --local-loss --gather-with-grad'
)
QUICK = (
    '--model RDNet-mini --precision fp32 --batch-size 50 --epochs 12 --lr 2e-3 --wd 0.2 '
    '--warmup 40 --grad-clip-norm 5 --aug-cfg scale=(0.5,1.0) --workers 0 --save-frequency 3'
)


def main(argv: Sequence[str]) -> None:
    data_help = 'has val/CLASS/ to score, and train/CLASS/ to caption unless you give --train-data'
    parser = base_parser(__doc__, data_help, 'a tiny model')
    parser.epilog = '`python -m open_clip_train.main --help` lists the other flags.'
    args, theirs = parser.parse_known_args(argv)
    device = 'cuda' if torch.cuda.is_available() else 'cpu'
    flags = [*(QUICK if args.quick else FULL).split(), '--device', device, *theirs]
    flags = ['--logs', os.fspath(args.out), *flags]
    settings = parse_args(flags)
    if settings.model not in list_models():
        raise UserError(f'--model {settings.model} is not in OpenCLIP or in projects/clip/models.')
    name = settings.name or run_name(Path(settings.logs), settings.resume == 'latest')
    flags += ['--name', name]

    validation = class_folders(args.data / 'val')
    _, rank, _ = world_info_from_env()
    captions = None if settings.train_data else args.out / CAPTIONS
    if rank == 0:
        files = [args.out / RESULTS, args.out / FIGURE, *([captions] if captions else [])]
        folders = [args.data / 'train', args.data / 'val']
        inputs = [*folders, *filter(None, [settings.train_data, settings.val_data])]
        Outputs(COMMAND, files=files, inputs=inputs, searched=folders, overwrite=args.overwrite)
        check_columns(settings)
        training = class_folders(args.data / 'train') if captions else {}
        args.out.mkdir(parents=True, exist_ok=True)
        if captions:  # the other ranks read it only after they have met this one
            write_result(COMMAND, captions, partial(write_captions, training))
    if captions:
        flags += ['--train-data', os.fspath(captions)]

    cpu_ranks.patch()
    if train(flags) == -1:
        raise UserError('OpenCLIP did not start, for the reason above.')
    leave_ranks()
    if rank != 0:
        return

    saved = Path(settings.logs, name, 'checkpoints').glob('epoch_[0-9]*.pt')
    checkpoints = sorted(saved, key=lambda path: int(path.stem.removeprefix('epoch_')))
    if not checkpoints:
        raise UserError(f'{Path(settings.logs, name)} has no whole checkpoint to score.')
    history = list(zero_shot_scores(settings, checkpoints, validation))
    chance = 100 / len(set(validation.values()))
    results = {
        'model': settings.model,
        'checkpoint': os.fspath(checkpoints[-1]),
        **history[-1],
        'chance': chance,
        'history': history,
    }
    save_json(COMMAND, args.out / RESULTS, results)
    save_figure(COMMAND, args.out / FIGURE, draw(history, chance, settings.model))
    print(f'Zero-shot top-1 is {results["top1"]:.1f}%, and chance is {chance:.1f}%.')
    print(f'Wrote {RESULTS} and {FIGURE} in {args.out}. The weights are in {checkpoints[-1]}')


def run_name(folder: Path, resume: bool) -> str:
    """The subfolder for logs and checkpoints. A fresh run takes a new one, and replaces nothing."""
    names = (path.name.removeprefix('run_') for path in folder.glob('run_*'))
    numbers = [int(name) for name in names if name.isdecimal()]
    if not (resume and numbers):
        return f'run_{max(numbers, default=0) + 1}'
    # A start that failed leaves a folder with nothing to continue from.
    saved = [number for number in numbers if any(folder.glob(f'run_{number}/checkpoints/epoch_*'))]
    return f'run_{max(saved or numbers)}'


def draw(history: Sequence[Mapping[str, float]], chance: float, title: str) -> Figure:
    figure = Figure(figsize=(5, 3.4), layout='constrained')
    axes = figure.subplots()
    seen = [row['samples_seen'] for row in history]
    for key, label in ('top5', 'top-5'), ('top1', 'top-1'):
        axes.plot(seen, [row[key] for row in history], marker='o', label=label)
    axes.axhline(chance, color='grey', linestyle='--', label='top-1 by chance')
    axes.set(title=title, xlabel='samples seen', ylabel='zero-shot accuracy (%)', ylim=(0, 100))
    axes.grid(alpha=0.3)
    axes.xaxis.set_major_formatter(EngFormatter(sep=''))
    figure.legend(loc='outside lower center', ncols=3)
    return figure


if __name__ == '__main__':
    run_script(main)
