"""The registered backbones, necks, heads and losses."""

from rdnet_mm import compat

compat.patch_all()
