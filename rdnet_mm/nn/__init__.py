"""The networks as plain PyTorch modules. Nothing here needs an mm package."""

# ruff: noqa: F401

from rdnet_mm.nn.backbone import Backbone
from rdnet_mm.nn.lcf_head import LCFNeck, SubNetworks
from rdnet_mm.nn.lcfnet import (
    LCFNet,
    LCFNetArch,
    LCFResNetCIFAR,
    cifar_channels,
    lcfnet_block,
    lcfnet_channels,
)
from rdnet_mm.nn.rdnet import RDNet, RDNetArch, rdnet_channels
