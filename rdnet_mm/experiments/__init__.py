"""Profile a model, and collect what the papers' analyses need."""

from rdnet_mm import compat

compat.patch_all()
