_base_ = './upernet_lcfnet_s_ade20k.py'

from rdnet_mm.nn import lcfnet_channels

channels = lcfnet_channels('large')
model = dict(
    backbone=dict(arch='large'),
    decode_head=dict(in_channels=channels),
    auxiliary_head=dict(in_channels=channels[2]),
)
