"""Train the residual and the dense generator with one critic and one recipe, and compare them."""

import hashlib
import sys
from argparse import ArgumentParser
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor
from torchvision.utils import make_grid
from tqdm import trange

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from projects.common import RESULTS, base_parser, images_in, run_script, save_figure, save_json
from projects.wgan.networks import GENERATORS, IMAGE_SIZE
from projects.wgan.scores import SPLITS, Scorer
from projects.wgan.training import GAN, Recipe
from rdnet_mm.cli.common import positive
from rdnet_mm.data.bands import displayable
from rdnet_mm.data.images import read_image
from rdnet_mm.errors import UserError
from rdnet_mm.outputs import Outputs, checksum, write_result
from rdnet_mm.weights.files import read_checkpoint

COMMAND = 'wgan'
FIGURE = 'samples.png'
#: A sample sheet has this many rows and columns.
SHEET = 6
QUICK = Recipe(
    steps=200,
    critic_steps=1,
    batch_size=16,
    lr=4e-4,
    critic_lr=2e-3,
    shrink=8,
    scorer='timm/resnet18.a1_in1k',
    samples=500,
    scores=2,
)

#: A row for each time that a generator was scored: its step, FID and IS.
History = list[dict[str, float]]


def build_parser() -> ArgumentParser:
    parser = base_parser(__doc__, 'has the images in train/', 'narrow networks and a short run')

    def add(flag: str, text: str, **options: Any) -> None:
        name = flag.removeprefix('--').replace('-', '_')
        full, quick = getattr(Recipe, name), getattr(QUICK, name)
        default = full if full == quick else f'{full}, or {quick} with --quick'
        parser.add_argument(flag, help=f'{text} (default: {default})', **options)

    count = dict(type=positive, metavar='N')
    add('--steps', 'updates of each generator', **count)
    add('--critic-steps', "the critic's updates for each one", **count)
    add('--batch-size', 'images in each update', **count)
    add('--lr', "the generator's first learning rate", type=float)
    add('--critic-lr', "the critic's", type=float, metavar='LR')
    add('--amp', 'train the generators in bfloat16', action='store_true')
    add('--shrink', 'divides the width of every network', type=int, choices=[1, 2, 4, 8])
    add('--seed', 'decides the weights, batches and noise', type=int, metavar='N')
    add('--scorer', 'the features for IS and FID', metavar='inception|timm/NAME|pixels')
    add('--samples', 'images to generate for each score', **count)
    add('--scores', 'times to score and save during training', **count)
    parser.epilog = 'A run continues from the checkpoints in --out. --overwrite starts it again.'
    return parser


def main(argv: Sequence[str]) -> None:
    args = build_parser().parse_args(argv)
    given = {field.name: getattr(args, field.name) for field in fields(Recipe)}
    given = {name: value for name, value in given.items() if value is not None}
    recipe = replace(QUICK if args.quick else Recipe(), **given)
    checkpoints = {name: args.out / f'{name}.pth' for name in GENERATORS}
    files = [args.out / RESULTS, args.out / FIGURE, *checkpoints.values()]
    folder = args.data / 'train'
    Outputs(COMMAND, files=files, inputs=[folder], searched=[folder], overwrite=args.overwrite)

    paths = images_in(folder)
    if min(len(paths), recipe.samples) < SPLITS:
        raise UserError(f'Scoring needs {SPLITS} or more images in {folder}, and in --samples.')
    data = fingerprint(paths)
    for checkpoint in checkpoints.values():
        if checkpoint.exists() and not args.overwrite:
            refuse_another_run(checkpoint, recipe, data)
    device = torch.device('cuda' if torch.cuda.is_available() else 'cpu')
    images = torch.stack([load_image(path) for path in paths]).to(device)
    scorer = Scorer(recipe.scorer, images)
    args.out.mkdir(parents=True, exist_ok=True)
    if args.overwrite:  # both at once, or a stop could leave the checkpoints of two runs
        for checkpoint in checkpoints.values():
            checkpoint.unlink(missing_ok=True)

    # Files are sorted by class, so even spacing shows every class.
    sheets = {'training images': images[:: max(len(images) // SHEET**2, 1)]}
    results = {}
    for name, checkpoint in checkpoints.items():
        gan = GAN(name, recipe, device)
        history = train(gan, images, scorer, checkpoint, data)
        parameters = sum(parameter.numel() for parameter in gan.generator.parameters())
        results[name] = {'parameters': parameters, **history[-1], 'history': history}
        sheets[f'{name} generator'] = gan.sample(SHEET**2)

    save_json(COMMAND, args.out / RESULTS, {'recipe': asdict(recipe), 'generators': results})
    save_figure(COMMAND, args.out / FIGURE, draw(sheets, results, recipe.scorer))
    if recipe.scorer != 'inception':
        print(f'These scores use {recipe.scorer}, so they do not compare with published ones.')
    print(f'Wrote {RESULTS} and {FIGURE} in {args.out}')


def fingerprint(paths: Sequence[Path]) -> str:
    """Identify the training images by their contents, so that their folder may move."""
    return hashlib.sha256(''.join(map(checksum, paths)).encode()).hexdigest()


def refuse_another_run(checkpoint: Path, recipe: Recipe, data: str) -> None:
    """Raise unless `checkpoint` has this recipe, and `data` is its images' fingerprint."""
    state = read_checkpoint(checkpoint)
    changes = [
        f'with {name}={saved}, not {value}'
        for name, value in asdict(recipe).items()
        if (saved := state['recipe'][name]) != value
    ]
    if state.get('data') != data:
        changes.append('on other images')
    if changes:
        raise UserError(
            f'{checkpoint} was trained {", and ".join(changes)}. Continue with the same flags and '
            'data, use another --out, or pass --overwrite to start again.'
        )


def load_image(path: Path) -> Tensor:
    """The centre square of an image, as (3, 32, 32) uint8."""
    picture = Image.fromarray(displayable(read_image(path)))
    return pil_to_tensor(ImageOps.fit(picture, (IMAGE_SIZE, IMAGE_SIZE)))


def train(gan: GAN, images: Tensor, scorer: Scorer, checkpoint: Path, data: str) -> History:
    """Train to the recipe's last step, scoring and saving at the start and at even intervals."""
    recipe = gan.recipe
    history = restore(gan, checkpoint) if checkpoint.exists() else []
    step = int(history[-1]['step']) if history else 0
    stops = {recipe.steps * index // recipe.scores for index in range(recipe.scores + 1)}
    for stop in sorted(stops - {row['step'] for row in history}):
        for current in trange(step, stop, desc=checkpoint.stem, leave=False, disable=None):
            gan.train_step(current, images)
        step = stop
        if not all(parameter.isfinite().all() for parameter in gan.generator.parameters()):
            raise UserError(f'The {checkpoint.stem} generator diverged by step {step}. Lower --lr.')
        scores = scorer(gan.sample(recipe.samples))
        history.append({'step': step, **scores})
        state = {**gan.state_dict(), 'recipe': asdict(recipe), 'data': data, 'history': history}
        write_result(COMMAND, checkpoint, partial(torch.save, state))
        listed = ', '.join(f'{name} {value:.2f}' for name, value in scores.items())
        print(f'{checkpoint.stem}, step {step}: {listed}', flush=True)
    return history


def restore(gan: GAN, checkpoint: Path) -> History:
    state = read_checkpoint(checkpoint)
    gan.load_state_dict(state)
    return state['history']


def draw(sheets: Mapping[str, Tensor], results: Mapping[str, Any], scorer: str) -> Figure:
    """A sheet for each set of images, and each generator's FID during training."""
    figure = Figure(figsize=(3 * len(sheets) + 3.4, 3.2), layout='constrained')
    *panels, curves = figure.subplots(1, len(sheets) + 1)
    for axes, (title, images) in zip(panels, sheets.items(), strict=True):
        grid = make_grid(images[: SHEET**2].cpu(), SHEET, padding=1, pad_value=255)
        axes.imshow(grid.permute(1, 2, 0), interpolation='nearest')
        axes.set_title(title)
        axes.set_axis_off()
    for name, result in results.items():
        steps, distances = ([row[key] for row in result['history']] for key in ('step', 'FID'))
        curves.plot(steps, distances, marker='o', label=name)
    curves.set(title=f'FID on {scorer}', xlabel='generator step', ylim=0)
    curves.grid(alpha=0.3)
    curves.legend()
    return figure


if __name__ == '__main__':
    run_script(main)
