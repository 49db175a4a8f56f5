"""Triton kernels. Importing this package registers each as an op in `torch.ops.rdnet_mm`."""

import pkgutil
from importlib import import_module

import triton

if int(triton.__version__.partition('.')[0]) < 3:
    raise ImportError(f'it needs Triton 3, which comes with torch 2.4, not {triton.__version__}')

for _module in pkgutil.iter_modules(__path__):
    import_module(f'{__name__}.{_module.name}')
