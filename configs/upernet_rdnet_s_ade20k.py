_base_ = './_base_/upernet_ade20k.py'

from rdnet_mm.nn import rdnet_channels

channels = rdnet_channels('small')
model = dict(
    backbone=dict(
        arch='small',
        drop_path_rate=0.2,
        init_cfg=dict(type='Pretrained', checkpoint='hf://naver-ai/rdnet_small.nv_in1k'),
    ),
    decode_head=dict(in_channels=channels),
    auxiliary_head=dict(in_channels=channels[2]),
)
