"""All the fast ops, for `rdnet-mm doctor` and the tests."""

import pkgutil
from importlib import import_module

from rdnet_mm import ops
from rdnet_mm.ops.dispatch import FAST_OPS, FastOp


def fast_ops() -> dict[str, FastOp]:
    """Every `FastOp` in this package, by name. Triton is not imported."""
    for module in pkgutil.iter_modules(ops.__path__):
        if not module.ispkg:
            import_module(f'{ops.__name__}.{module.name}')
    return dict(sorted(FAST_OPS.items()))
