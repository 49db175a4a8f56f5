# LCFNet-S with the 32×4d blocks of ResNeXt.
_base_ = './_base_/lcf_in1k.py'

from rdnet_mm.nn import lcfnet_block, lcfnet_channels

arch = dict(groups=32, inner_ratio=0.5)
channels = lcfnet_channels(arch)
model = dict(
    backbone=dict(arch=arch),
    neck=dict(in_channels=channels, block=lcfnet_block(arch)),
    head=dict(in_channels=channels[-1], num_subnets=3),
)
