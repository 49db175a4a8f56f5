"""The `rdnet-mm` command.

A command is a module with `add_arguments` and `run`, and its docstring is its help. It imports
torch only inside `run`, so that `--help` answers at once.
"""

import argparse
import io
import sys
from collections.abc import Sequence
from importlib import import_module

from rdnet_mm import __version__
from rdnet_mm.errors import UserError

COMMANDS = (
    'train',
    'test',
    'demo',
    'list',
    'swap',
    'new',
    'check',
    'compare',
    'predict',
    'export',
    'profile',
    'analyze',
    'doctor',
)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser('rdnet-mm', description='RDNet and LCFNet for OpenMMLab.')
    parser.add_argument('--version', action='version', version=__version__)
    commands = parser.add_subparsers(title='commands', metavar='COMMAND', required=True)
    for name in COMMANDS:
        module = import_module(f'rdnet_mm.cli.{name}')
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file's name need not be valid UTF-8
        sys.stdout.reconfigure(errors='backslashreplace')
    args = build_parser().parse_args(argv)
    try:
        args.run(args)
    except (UserError, OSError) as error:
        sys.exit(f'error: {error}')
    except KeyboardInterrupt:
        sys.exit(130)
