"""mmengine imports any `type` that is not registered, so a config can call any function.

That suits a config of the user's own, but not one that came inside a model file. The lookups are
guarded, because layers also turn other arguments, such as `padding_mode`, into types.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

from mmengine.registry import Registry, registry

from rdnet_mm.compat.packages import TOOLBOXES, require_toolbox
from rdnet_mm.errors import UserError

#: The packages that may begin a dotted type.
_PACKAGES = (*TOOLBOXES, 'mmengine', 'mmcv', 'torch', 'rdnet_mm')
#: The modules whose parts read files, download them or evaluate text, whatever their arguments.
#: They are from a search of the toolboxes' last releases for such calls.
_NEED_MORE_THAN_WEIGHTS = (
    'functools',  # mmpretrain's wrappers of torchvision's transforms, which evaluate `dtype`
    'mmdet.datasets.transforms.text_transformers',
    'mmdet.models.dense_heads.atss_vlfusion_head',
    'mmdet.models.detectors.glip',
    'mmdet.models.detectors.grounding_dino',
    'mmdet.models.language_models',
    'mmdet.models.task_modules.tracking',
    'mmpretrain.models.classifiers.hugging_face',
    'mmpretrain.models.heads.vqa_head',
    'mmpretrain.models.multimodal',
    'mmpretrain.models.retrievers',
    'mmpretrain.models.selfsup',
    'mmpretrain.models.utils.huggingface',
    'mmpretrain.models.utils.tokenizer',
    'mmpretrain.models.utils.vector_quantizer',
    'mmseg.models.backbones.vpd',
    'transformers',
)

#: The file whose config this thread is building.
_source: ContextVar[str | None] = ContextVar('source', default=None)


class NeedsConfig(UserError):
    """A model file is not enough to build its model."""

    def __init__(self, source: str, reason: str) -> None:
        super().__init__(
            f'{source} needs its config, because {reason}. If you trust the config, name it '
            'before the model, as in `rdnet-mm predict CONFIG MODEL …`, or give it to '
            '`rdnet_mm.load` as `config=`.'
        )
        self.reason = reason


@contextmanager
def registered_types_only(source: str | None) -> Iterator[None]:
    """For building a config that was stored in `source`. With None, nothing is restricted."""
    if source:
        _guard_lookups()
    token = _source.set(source)
    try:
        yield
    finally:
        _source.reset(token)


def check_type(name: str, source: str) -> None:
    """Raise unless `name`, with or without a scope, is in some registry. This imports no more."""
    scope, _, inside = name.partition('.')
    if inside and scope in TOOLBOXES:
        require_toolbox(scope)
    key = inside if scope in (*TOOLBOXES, 'mmengine') else name
    if not (any(key in table for table in _tables()) or _registered_at(name)):
        raise NeedsConfig(source, f'its type {name!r} is not one of those that are registered')


def _tables() -> list[dict[str, Any]]:
    modules = (sys.modules.get(f'{package}.registry') for package in ('mmengine', *TOOLBOXES))
    values = (value for module in modules if module for value in vars(module).values())
    return [value.module_dict for value in values if isinstance(value, Registry)]


def _registered_at(path: str) -> Any:
    """The registered class with this dotted name, as a pure-Python config is stored. Or None."""
    module, _, name = path.rpartition('.')
    if module.partition('.')[0] not in _PACKAGES or module not in sys.modules:
        return None
    found = vars(sys.modules[module]).get(name)
    return found if any(found is part for t in _tables() for part in t.values()) else None


@cache
def _guard_lookups() -> None:
    look_up, import_object = Registry.get, registry.get_object_from_string

    @wraps(look_up)
    def get(self: Registry, key: str) -> Any:
        if not (source := _source.get()):
            return look_up(self, key)
        if '.' in key and key.partition('.')[0] not in _PACKAGES:  # it would be taken for a scope
            check_type(key, source)
        found = look_up(self, key)
        module = getattr(found, '__module__', None) or type(found).__module__
        if module.startswith(_NEED_MORE_THAN_WEIGHTS):
            raise NeedsConfig(source, f'its part {key} reads other files or evaluates text')
        return found

    def find_object(name: str) -> Any:
        return (_registered_at if _source.get() else import_object)(name)

    Registry.get, registry.get_object_from_string = get, find_object
