"""Read, walk, override and write configs."""

from rdnet_mm import compat

compat.patch_all()
