_base_ = './_base_/upernet_ade20k.py'

from rdnet_mm.nn import rdnet_channels

channels = rdnet_channels('tiny')
model = dict(
    backbone=dict(
        arch='tiny',
        drop_path_rate=0.1,
        init_cfg=dict(type='Pretrained', checkpoint='hf://naver-ai/rdnet_tiny.nv_in1k'),
    ),
    decode_head=dict(in_channels=channels),
    auxiliary_head=dict(in_channels=channels[2]),
)
