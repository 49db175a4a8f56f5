"""All the fast ops, for `rdnet-mm doctor` and the tests."""

import pkgutil
from importlib import import_module

from rdnet_mm import ops
from rdnet_mm.ops import detection
from rdnet_mm.ops.dispatch import FAST_OPS, FastOp


def fast_ops() -> dict[str, FastOp]:
    """Every `FastOp` in this package, by name. Triton is not imported."""
    for package in ops, detection:
        for module in pkgutil.iter_modules(package.__path__):
            if not module.ispkg:
                import_module(f'{package.__name__}.{module.name}')
    return dict(sorted(FAST_OPS.items()))
