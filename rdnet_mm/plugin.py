"""Importing this module registers all that the installed toolboxes allow.

In a config: `custom_imports = dict(imports=['rdnet_mm.plugin'])`.
"""

from importlib import import_module

import rdnet_mm.engine.optim.layer_decay
import rdnet_mm.engine.training.runner
import rdnet_mm.models.layers  # noqa: F401
from rdnet_mm.compat.packages import MissingPackageError, require_toolbox

_MODULES = {
    'mmpretrain': [
        'models.backbones',
        'models.lcf',
        'models.hub',
        'tasks.cls.transforms',
        'tasks.cls.datasets',
        'tasks.cls.metrics',
        'tasks.cls.timm_recipe',
    ],
    'mmseg': ['models.seg_heads', 'models.segmentor', 'tasks.seg.datasets', 'tasks.seg.metrics'],
    'mmdet': ['models.detectors', 'tasks.det.datasets', 'tasks.det.metrics'],
}

for toolbox, modules in _MODULES.items():
    try:
        require_toolbox(toolbox)
    except MissingPackageError:
        continue  # a config that uses this toolbox raises the error again
    for module in modules:
        import_module(f'rdnet_mm.{module}')
