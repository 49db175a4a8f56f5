"""Apply `--cfg-options` and `--data-root`, which every command that reads a config takes."""

from collections.abc import Sequence

from mmengine.config import Config

from rdnet_mm.cfg.overrides import set_data_root
from rdnet_mm.cfg.read import override


def apply_options(cfg: Config, options: Sequence[str], data_root: str | None) -> Config:
    """Apply the `KEY=VALUE` options in order, and then `data_root`. Returns `cfg`."""
    for option in options:
        override(cfg, [option])
        key, _, text = option.partition('=')  # mmengine would drop a path's spaces
        if key == 'data_root':  # each data set holds its own copy of the value
            set_data_root(cfg, text.strip('\'"'))
    if data_root:
        set_data_root(cfg, data_root)
    return cfg
