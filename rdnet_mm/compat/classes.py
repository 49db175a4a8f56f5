"""Name classes of the toolboxes, for `isinstance`, without importing a toolbox."""

import sys


def imported_classes(*names: str) -> tuple[type, ...]:
    """The classes with these dotted names, such as 'mmdet.engine.PipelineSwitchHook'.

    A class whose module has not been imported is left out, since it can have no instances.
    """
    paths = (name.rpartition('.') for name in names)
    return tuple(getattr(sys.modules[path], name) for path, _, name in paths if path in sys.modules)
