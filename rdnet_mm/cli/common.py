"""The arguments that several commands take, and the config that they describe."""

from __future__ import annotations

import gc
import os
import sys
import warnings
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rdnet_mm.outputs import add_overwrite_argument
from rdnet_mm.weights.backbones import BACKBONES, TIMM

if TYPE_CHECKING:
    from mmengine.config import Config
    from mmengine.runner import Runner

CHECKPOINT_HELP = 'a file, a work folder, a URL, or hf://OWNER/REPO[@REVISION][/FILE]'
CONFIG_HELP = 'a path, a name from `rdnet-mm list`, or mmdet::DIR/FILE.py'

# The toolboxes give these warnings on every run, whatever the user does.
_NOISE = (
    'pkg_resources is deprecated',
    r'`torch\.(jit|cuda\.amp)\.',
    '`TorchScript` support',
    '``build_loss`` would be deprecated',
    'Default ``avg_non_ignore``',
    'For binary segmentation, we suggest',
    'The draw is False',
    '`reduce_zero_label` will be deprecated',
    'This DataLoader will create',
)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f'{text!r} is not a positive integer')
    return int(text)


def add_config_arguments(parser: ArgumentParser) -> None:
    parser.add_argument('config', metavar='CONFIG', help=CONFIG_HELP)
    add_cfg_options_argument(parser)


def add_cfg_options_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        '--cfg-options',
        nargs='+',
        action='extend',
        default=[],
        metavar='KEY=VALUE',
        help='settings to override, such as model.backbone.with_cp=True',
    )


def add_checkpoint_arguments(parser: ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument('checkpoint', metavar='CHECKPOINT', help=CHECKPOINT_HELP)


def add_run_arguments(parser: ArgumentParser) -> None:
    add_config_arguments(parser)
    add = parser.add_argument
    add('--work-dir', metavar='DIR', help='for logs and checkpoints (default: work_dirs/CONFIG)')
    add('--data-root', metavar='DIR', help="the data set's folder")
    add('--no-pin-memory', action='store_true', help='do not pin the batches in memory')
    add(
        '--launcher',
        choices=['none', 'pytorch', 'slurm', 'mpi'],
        help='what started the ranks (default: pytorch under torchrun, else none)',
    )
    add('--local-rank', '--local_rank', type=int, default=0, help='set by the launcher')


def backbone_options(*more: str) -> dict[str, Any]:
    """The `type` and `metavar` of an argument that names a backbone, or is one of `more`."""
    names = [*more, f'{TIMM}NAME', *BACKBONES]

    def backbone(text: str) -> str:
        if text not in names and not text.startswith(TIMM):
            raise ArgumentTypeError(f'{text!r} is not one of {", ".join(names)}')
        return text

    return {'type': backbone, 'metavar': f'{{{",".join(names)}}}'}


def add_writing_arguments(parser: ArgumentParser, *more_backbones: str) -> None:
    add = parser.add_argument
    add(
        '--backbone',
        default='rdnet_t',
        help='default: rdnet_t',
        **backbone_options(*more_backbones),
    )
    add('--out', type=Path, required=True, metavar='NEW.py', help='the config to write')
    add_overwrite_argument(parser)


def load_plugin() -> None:
    for message in _NOISE:
        warnings.filterwarnings('ignore', message)
    if 'rdnet_mm.plugin' not in sys.modules:
        # These imports create a million long-lived objects, which the GC would rescan many times.
        gc.disable()
        try:
            import_module('rdnet_mm.plugin')
            gc.freeze()
        finally:
            gc.enable()


def load_config(name: str, options: Sequence[str] = (), data_root: str | None = None) -> Config:
    """Load the plugin and a config, and apply `--cfg-options` and then `--data-root`."""
    load_plugin()
    from rdnet_mm.cfg.options import apply_options
    from rdnet_mm.cfg.read import read_config

    return apply_options(read_config(name), options, data_root)


def load_run_config(args: Namespace) -> Config:
    """The config with all of `add_run_arguments` applied."""
    cfg = load_config(args.config, args.cfg_options, args.data_root)
    from rdnet_mm.engine.training.run import place_run

    os.environ.setdefault('LOCAL_RANK', str(args.local_rank))
    place_run(cfg, args.config, args.cfg_options, args.work_dir, args.launcher)
    return cfg


def build_runner(cfg: Config, splits: Sequence[str]) -> Runner:
    """The engine's `build_runner`, which a command cannot import until it runs."""
    from rdnet_mm.engine.training import run

    return run.build_runner(cfg, splits)
