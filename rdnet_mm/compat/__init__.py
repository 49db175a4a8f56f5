"""Patches for bugs in OpenMMLab's last releases and their dependencies, one file for each bug.

A patch applies only where its bug is present, and only in this process: nothing on disk changes.
"""

from functools import cache
from importlib import import_module

from rdnet_mm.compat import packages, spawn

#: The modules whose `patch()` is always applied, in this order.
_ALWAYS = (
    'mmcv_ops',
    'transformers5',
    'checkpoints',
    'config_bom',
    'metafile',
    'pillow_limit',
    'many_bands',
)


@cache
def patch_all() -> None:
    """Make the installed toolboxes importable and usable. Call it before importing one."""
    packages.require('mmengine', 'mmcv')
    packages.require_opencv()
    # The patches are imported only now, because they need those packages.
    for module in [import_module(f'rdnet_mm.compat.{name}') for name in _ALWAYS]:
        module.patch()
    spawn.run_first_in_children(patch_all)
