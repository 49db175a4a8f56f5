"""The shipped configs and their released weights, as `configs/metafile.yml` lists them."""

from pathlib import Path
from typing import Any

import yaml

from rdnet_mm.errors import UserError

_PACKAGE = Path(__file__).parents[1]
#: Inside the package when installed from a wheel, beside it in a checkout.
CONFIG_DIR = (_PACKAGE if (_PACKAGE / 'configs').is_dir() else _PACKAGE.parent) / 'configs'
METAFILE = CONFIG_DIR / 'metafile.yml'


def zoo() -> dict[str, dict[str, Any]]:
    """Each shipped model's entry in the metafile, by name."""
    return {model['Name']: model for model in yaml.safe_load(METAFILE.read_bytes())['Models']}


def config_path(name: str) -> Path:
    """The file of a shipped config, such as 'upernet_rdnet_t_ade20k'."""
    path = CONFIG_DIR / f'{name}.py'
    if not path.is_file():
        raise UserError(
            f'There is no config at {name}.py, and no shipped config is called {name!r}. '
            '`rdnet-mm list` names the shipped ones.'
        )
    return path
