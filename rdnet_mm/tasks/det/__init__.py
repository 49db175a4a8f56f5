"""Object detection and instance segmentation, on mmdet."""

from rdnet_mm import compat

compat.patch_all()
