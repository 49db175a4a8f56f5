"""Finding, reading and strictly loading weights. Nothing here needs an mm package."""

from rdnet_mm.weights.files import read_checkpoint
from rdnet_mm.weights.loading import load_backbone
from rdnet_mm.weights.zoo import config_path, zoo

__all__ = ['config_path', 'load_backbone', 'read_checkpoint', 'zoo']
