"""Find a config, read it, and apply `--cfg-options` to it."""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mmengine.config import Config, DictAction
from mmengine.utils import get_object_from_string

from rdnet_mm.cfg.migration import keep_swapped_recipe
from rdnet_mm.compat.packages import TOOLBOXES, require, require_toolbox
from rdnet_mm.errors import UserError
from rdnet_mm.weights.zoo import config_path


def find_config(name: str) -> Path:
    """The file for a path, a shipped config's name, or `TOOLBOX::DIR/FILE.py`."""
    toolbox, _, inside = name.partition('::')
    if inside:
        if toolbox not in TOOLBOXES:
            raise UserError(f'{name} must start with one of {", ".join(TOOLBOXES)}.')
        require(toolbox)
        package: Any = find_spec(toolbox)
        path = Path(package.origin).parent / '.mim/configs' / inside
    else:
        path = Path(name).expanduser()
    if path.is_file():
        return path
    if path.name == name:
        return config_path(name.removesuffix('.py'))
    raise UserError(f'There is no config at {name}. `rdnet-mm list` names the shipped ones.')


def read_config(name: str) -> Config:
    path = find_config(name)
    try:
        cfg = Config.fromfile(path)
    except Exception as error:  # a config is the user's own Python
        if isinstance(error, ModuleNotFoundError):
            for toolbox in TOOLBOXES:
                if str(error).startswith(toolbox):
                    require(toolbox)
        reason = error.__cause__ or error
        raise UserError(f'{path} does not load: {type(reason).__name__}: {reason}') from error
    if 'model' not in cfg:
        raise UserError(f'{path} has no `model`, so it is not a complete config.')
    name_toolbox(cfg)
    keep_swapped_recipe(cfg)
    if cfg.get('default_scope') in TOOLBOXES:
        require_toolbox(cfg.default_scope)
    return cfg


def name_toolbox(cfg: Config) -> None:
    """Fill in `default_scope` from the model's type. A pure-Python config leaves it as None."""
    if cfg.get('default_scope') or not isinstance(cfg.get('model'), Mapping):
        return
    kind = cfg.model.get('type')
    if isinstance(kind, str) and kind.partition('.')[0] not in TOOLBOXES:
        kind = get_object_from_string(kind)  # a dumped pure-Python config has dotted class names
    names = [base.__module__ for base in kind.__mro__] if isinstance(kind, type) else [str(kind)]
    packages = (name.partition('.')[0] for name in names)
    if toolbox := next((package for package in packages if package in TOOLBOXES), None):
        cfg.default_scope = toolbox


def override(cfg: Config, options: Sequence[str]) -> None:
    """Apply `KEY=VALUE` strings as the toolboxes' `--cfg-options` does."""
    for option in options:
        parsed = Namespace(values=None)
        try:
            DictAction([], 'values')(None, parsed, [option])
            cfg.merge_from_dict(parsed.values)
        except (AssertionError, KeyError, TypeError, ValueError) as error:
            reason = error if '=' in option else 'the form is KEY=VALUE'
            raise UserError(f'--cfg-options {option}: {reason}') from error
        except RecursionError as error:  # mmengine's parser recurses without end on `dict(…)`
            raise UserError(f'--cfg-options {option}: a dict must go in a config file.') from error
