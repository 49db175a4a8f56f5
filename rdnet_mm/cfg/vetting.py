"""Make a config from settings that came inside a model file, and so may be anybody's.

Building the result imports nothing, and reads nothing but the weights.
`compat/registered_types.py` guards the building itself.
"""

import re
from collections.abc import Mapping
from typing import Any

from mmengine.config import Config

from rdnet_mm.cfg.parse import Code
from rdnet_mm.cfg.walk import type_name
from rdnet_mm.compat.packages import TOOLBOXES, require_toolbox
from rdnet_mm.compat.registered_types import NeedsConfig, check_type

#: These say where the first weights or the data came from. A trained model needs none of them.
_SOURCES = {
    'backend_args',
    'cache_dir',
    'checkpoint_path',
    'file_client_args',
    'init_cfg',
    'pretrained',
    'pretrained_cfg',
    'pretrained_cfg_overlay',
    'teacher_ckpt',
}
#: Settings of a loss, which name a file if they are text.
_LOSS_FILES = {'class_weight', 'margins'}
#: Text that is more than a setting: a URL or one of timm's `hf-hub:` and `local-dir:` names, a key
#: that `dict(pairs)` would put past these checks, or a type that downloads weights by default.
_NOT_A_SETTING = re.compile(r':|^(type|_scope_)$|TIMMBackbone')
#: mmcv and mmdet look these up by name, outside the registries.
_OPERATORS = {
    *('nms', 'soft_nms'),
    *('RoIAlign', 'RoIPool', 'DeformRoIPoolPack', 'ModulatedDeformRoIPoolPack'),
}


def vetted(settings: Mapping[str, Any], source: str) -> Config:
    """The config, whose `stored_in` is `source`. Raises `NeedsConfig` if it is not safe."""
    scope = settings.get('default_scope')
    if scope not in TOOLBOXES:
        raise NeedsConfig(source, f'its `default_scope` is {scope!r}')
    require_toolbox(scope)
    settings = without_sources(settings)
    _check(settings, source)
    return Config({**settings, 'stored_in': source})


def without_sources(value: Any) -> Any:
    """A copy without the settings that name the files that training started from."""
    if isinstance(value, list | tuple):
        return type(value)(map(without_sources, value))
    if not isinstance(value, Mapping):
        return value
    kept = {
        key: without_sources(item)
        for key, item in value.items()
        if key not in _SOURCES and not (key in _LOSS_FILES and isinstance(item, str))
    }
    # mmseg's downloads weights unless it is told not to.
    return kept | {'pretrained': False} if type_name(kept) == 'TIMMBackbone' else kept


def _check(value: Any, source: str, key: Any = None) -> None:
    if isinstance(value, Code):
        raise NeedsConfig(source, f'its setting `{key}` is the code `{value.text:.80}`')
    if key == 'type':
        if str(value) not in _OPERATORS:
            check_type(str(value), source)
    elif key == '_scope_':
        if value in TOOLBOXES:
            require_toolbox(value)
        elif value not in (None, 'mmengine'):
            raise NeedsConfig(source, f'it has a part from the package {value!r}')
    elif isinstance(value, dict):
        for name, item in value.items():
            _check(item, source, name)
    elif isinstance(value, list | tuple):
        for item in value:
            _check(item, source, key)
    elif isinstance(value, str) and (key == 'teacher_config' or _NOT_A_SETTING.search(value)):
        raise NeedsConfig(source, f'its setting `{key}` names {value!r:.200}')
