"""The registered runner, loops, optimizer parts, hooks, transforms and metrics."""

from rdnet_mm import compat

compat.patch_all()
