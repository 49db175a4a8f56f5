"""Importing this module registers all that the installed toolboxes allow.

In a config: `custom_imports = dict(imports=['rdnet_mm.plugin'])`.
"""

from importlib import import_module

import rdnet_mm.engine.optim.layer_decay
import rdnet_mm.engine.training.early_stopping
import rdnet_mm.engine.training.runner
import rdnet_mm.models.layers
import rdnet_mm.tasks.crops
import rdnet_mm.tasks.transforms  # noqa: F401
from rdnet_mm.compat.packages import MissingPackageError, require_toolbox
from rdnet_mm.tasks import all_tasks

for task in all_tasks():
    try:
        require_toolbox(task.toolbox)
    except MissingPackageError:
        continue  # a config that uses this toolbox raises the error again
    for module in task.modules:
        import_module(f'rdnet_mm.{module}')
