# RegNetY-800MF, with its last stage as wide as its third, as in LCFNet-S. The paper does not give
# the number of sub-networks. We use two, which match its count of 9.8M parameters.
_base_ = './_base_/lcf_in1k.py'

from rdnet_mm.nn import lcfnet_block, lcfnet_channels

arch = dict(
    widths=(64, 128, 320, 320),
    depths=(1, 3, 8, 2),
    stem_channels=32,
    regnet_stem=True,
    resnet_d=False,
    inner_ratio=1,
    group_width=16,
    se_ratio=0.25,
    se_of_input=True,
)
channels = lcfnet_channels(arch)
model = dict(
    backbone=dict(arch=arch),
    neck=dict(in_channels=channels, block=lcfnet_block(arch)),
    head=dict(in_channels=channels[-1], num_subnets=2),
)
