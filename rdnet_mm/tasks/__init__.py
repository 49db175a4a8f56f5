"""All that differs between segmentation, detection and classification."""

from rdnet_mm import compat

compat.patch_all()
