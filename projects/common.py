"""What the projects' scripts share: their basic flags, their data's layout and their results."""

import json
import sys
from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from rdnet_mm.data.files import list_files
from rdnet_mm.errors import UserError, some
from rdnet_mm.outputs import add_overwrite_argument, write_result

RESULTS = 'results.json'


def base_parser(description: str | None, data_help: str, quick_help: str) -> ArgumentParser:
    parser = ArgumentParser(description=description, allow_abbrev=False)
    parser.add_argument('--data', type=Path, required=True, metavar='DIR', help=data_help)
    parser.add_argument('--out', type=Path, required=True, metavar='DIR', help='for the results')
    parser.add_argument('--quick', action='store_true', help=quick_help)
    add_overwrite_argument(parser)
    return parser


def run_script(main: Callable[[Sequence[str]], None]) -> None:
    """Call `main`, and report a user's mistake without a traceback."""
    try:
        main(sys.argv[1:])
    except (UserError, OSError) as error:
        sys.exit(f'error: {error}')
    except KeyboardInterrupt:
        sys.exit(130)


def images_in(folder: Path) -> list[Path]:
    """The absolute paths of the images at any depth below `folder`. There is at least one."""
    if not (files := list_files(folder)):
        raise UserError(f'There are no images in {folder}. Check `--data`.')
    return [folder.absolute() / file for file in files]


def class_folders(folder: Path) -> dict[Path, str]:
    """Map each image in `folder/CLASS/` to the name of its class."""
    parts = {image: image.relative_to(folder.absolute()).parts for image in images_in(folder)}
    if loose := [image.name for image, path in parts.items() if len(path) == 1]:
        raise UserError(f'In {folder}, move {some(loose)} into a folder for each class.')
    classes = {image: path[0] for image, path in parts.items()}
    if len(set(classes.values())) < 2:
        raise UserError(f'{folder} needs a folder of images for each of two or more classes.')
    return classes


def save_json(command: str, path: Path, value: Any) -> None:
    text = json.dumps(value, indent=2) + '\n'
    write_result(command, path, lambda draft: draft.write_text(text, 'utf-8'))


def save_figure(command: str, path: Path, figure: Figure) -> None:
    write_result(command, path, lambda draft: figure.savefig(draft, format='png', dpi=100))
