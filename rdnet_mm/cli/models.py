"""A trained model as `predict`, `export`, `profile` and `rdnet_mm.load` name it."""

from __future__ import annotations

from argparse import ArgumentParser
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from rdnet_mm.cli.common import (
    CHECKPOINT_HELP,
    CONFIG_HELP,
    add_cfg_options_argument,
    load_config,
    load_plugin,
)
from rdnet_mm.compat.packages import require_extra
from rdnet_mm.errors import UserError
from rdnet_mm.weights.zoo import CONFIG_DIR

if TYPE_CHECKING:
    from mmengine.config import Config

    from rdnet_mm.engine.network import Scale
    from rdnet_mm.engine.predictor import Predictor

_CONFIG_SUFFIXES = '.py', '.json', '.yaml', '.yml'


def names_config(name: str) -> bool:
    """Whether an argument is a config, and not a model. The other arguments have no say."""
    path = Path(name).expanduser()
    if '://' in name:
        return False
    if '::' in name or (path.suffix in _CONFIG_SUFFIXES and not path.is_dir()):
        return True
    if path.name != name:
        return False
    # A bare word is a shipped config's name, or a misspelt one, unless it is only a file or folder.
    return (CONFIG_DIR / f'{name}.py').is_file() or not (path.suffix or path.exists())


def add_model_arguments(parser: ArgumentParser, usage: str) -> None:
    """`[CONFIG] MODEL`, as `first` and `second`. `usage` is what follows them."""
    parser.usage = f'%(prog)s [CONFIG] MODEL {usage} [options]'
    needed = 'needed only if the model holds none, or uses your own code'
    parser.add_argument('first', metavar='CONFIG', help=f'{CONFIG_HELP}; {needed}')
    # With `nargs='?'`, no flag could stand between the two.
    parser.add_argument('second', metavar='MODEL', help=CHECKPOINT_HELP).required = False
    add_cfg_options_argument(parser)


@dataclass
class Model:
    """A model's file, its config if the user gave one, and `--cfg-options`."""

    source: str
    config: str | None = None
    options: Sequence[str] = ()

    @classmethod
    def split(
        cls, arguments: Sequence[str | None], options: Sequence[str]
    ) -> tuple[Model, list[str]]:
        """The model that a command's first arguments name, and the arguments that follow."""
        first, *rest = (argument for argument in arguments if argument is not None)
        if not names_config(first):
            return cls(first, None, options), rest
        if not rest:
            raise UserError(f'{first} is taken for a config, so a checkpoint must follow it.')
        return cls(rest[0], first, options), rest[1:]

    @property
    def is_onnx(self) -> bool:
        return self._suffix == '.onnx'

    @property
    def _suffix(self) -> str:
        return Path(urlsplit(self.source).path if '://' in self.source else self.source).suffix

    @cached_property
    def cfg(self) -> Config:
        """The user's config if there is one, and otherwise the one in the file."""
        if self._suffix in ('.onnx', '.pt2'):
            raise UserError(
                f'{self.source} is an exported graph. Give the checkpoint that it came from.'
            )
        if self.config:
            return load_config(self.config, self.options)
        if names_config(self.source) and not Path(self.source).is_dir():
            raise UserError(
                f'{self.source} is not a trained model. Give a checkpoint or a work folder.'
            )
        load_plugin()
        from rdnet_mm.cfg.options import apply_options
        from rdnet_mm.engine.stored_config import stored_config

        return apply_options(stored_config(self.source), self.options, None)

    def predictor(
        self, batch_size: int | None, top: int, scale: Scale, probabilities: bool = False
    ) -> Predictor:
        load_plugin()
        from rdnet_mm.engine.onnx_network import onnx_network
        from rdnet_mm.engine.predictor import Predictor

        if not self.is_onnx:
            return Predictor(self.cfg, self.source, batch_size, top, scale, probabilities)
        if self.config or self.options:
            raise UserError(
                f'{self.source} takes no config and no --cfg-options: its settings are fixed. '
                'Give the file alone, or export it again with other settings.'
            )
        require_extra('onnx', 'onnxruntime')
        return Predictor.over(onnx_network(self.source, scale, top, probabilities), batch_size)
