"""Patches for OpenMMLab's last releases, a file for each fault.

A patch acts only where its fault is present, and only in this process: nothing on disk changes.
"""

from functools import cache

from rdnet_mm.compat import packages


@cache
def patch_all() -> None:
    """Make the installed toolboxes importable and usable. Call it before importing one."""
    packages.require('mmengine', 'mmcv')
    packages.require_opencv()

    from rdnet_mm.compat import checkpoints, config_bom, metafile, mmcv_ops, spawn, transformers5

    mmcv_ops.patch()
    transformers5.patch()
    checkpoints.patch()
    config_bom.patch()
    metafile.patch()
    spawn.run_first_in_children(patch_all)
