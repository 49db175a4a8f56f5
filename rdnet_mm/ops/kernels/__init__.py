"""Triton kernels. Importing this package registers each as an op in `torch.ops.rdnet_mm`."""

import pkgutil
from importlib import import_module

for _module in pkgutil.iter_modules(__path__):
    import_module(f'{__name__}.{_module.name}')
