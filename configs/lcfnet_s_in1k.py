_base_ = './_base_/lcf_in1k.py'

from rdnet_mm.nn import lcfnet_channels

channels = lcfnet_channels('small')
model = dict(
    backbone=dict(arch='small'),
    neck=dict(in_channels=channels),
    head=dict(in_channels=channels[-1], num_subnets=3),
)
