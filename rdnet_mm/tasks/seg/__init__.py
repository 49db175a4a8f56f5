"""Semantic segmentation, on mmseg."""

from rdnet_mm import compat

compat.patch_all()
