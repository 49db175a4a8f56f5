_base_ = './_base_/in1k.py'

from rdnet_mm.nn import rdnet_channels

model = dict(
    backbone=dict(arch='large', drop_path_rate=0.5),
    head=dict(in_channels=rdnet_channels('large')[-1]),
)
