"""Train, test, predict with and export a model. It knows the tasks only through `Task`."""

from rdnet_mm import compat

compat.patch_all()
