"""Image classification, on mmpretrain."""

from rdnet_mm import compat

compat.patch_all()
