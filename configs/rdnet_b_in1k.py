_base_ = './_base_/in1k.py'

from rdnet_mm.nn import rdnet_channels

model = dict(
    backbone=dict(arch='base', drop_path_rate=0.4),
    head=dict(in_channels=rdnet_channels('base')[-1]),
)
