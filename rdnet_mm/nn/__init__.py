"""The networks as plain PyTorch modules. Nothing here needs an mm package."""

from rdnet_mm.nn.backbone import Backbone
from rdnet_mm.nn.rdnet import RDNet, RDNetArch, rdnet_channels

__all__ = ['Backbone', 'RDNet', 'RDNetArch', 'rdnet_channels']
