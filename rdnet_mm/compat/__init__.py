"""Mends for OpenMMLab's last releases, a file for each fault.

A mend acts only where its fault is present, and only in this process: nothing on disk changes.
"""

from functools import cache

from rdnet_mm.compat import packages


@cache
def mend() -> None:
    """Make the installed toolboxes importable and usable. Call it before importing one."""
    packages.require('mmengine', 'mmcv')
    packages.require_opencv()

    from rdnet_mm.compat import checkpoints, config_bom, metafile, mmcv_ops, spawn, transformers5

    mmcv_ops.mend()
    transformers5.mend()
    checkpoints.mend()
    config_bom.mend()
    metafile.mend()
    spawn.run_first_in_children(mend)
