"""mmdet and mmseg do not import without `mmcv._ext`, which mmcv-lite lacks."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from rdnet_mm.compat import mmcv_kernels

NAME = 'mmcv._ext'


def patch() -> None:
    if find_spec(NAME) is None:
        sys.modules[NAME] = _StandIn(NAME)


class _StandIn(ModuleType):
    """A fake `mmcv._ext`. mmcv checks that every op exists, so missing ones raise when called."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        # With no loader, mmengine and mmcv still report that the compiled ops are absent.
        self.__spec__ = ModuleSpec(name, loader=None)

    def __getattr__(self, op: str) -> Callable[..., Any]:
        if op.startswith('_'):
            raise AttributeError(op)
        return getattr(mmcv_kernels, op, lambda *args, **kwargs: mmcv_kernels.unavailable(op))
