_base_ = './_base_/upernet_ade20k.py'

from rdnet_mm.nn import rdnet_channels

channels = rdnet_channels('base')
model = dict(
    backbone=dict(
        arch='base',
        drop_path_rate=0.2,
        init_cfg=dict(type='Pretrained', checkpoint='hf://naver-ai/rdnet_base.nv_in1k'),
    ),
    decode_head=dict(in_channels=channels),
    auxiliary_head=dict(in_channels=channels[2]),
)
# We follow the authors' released config. Their paper says weight decay 0.03 and drop path 0.3.
optim_wrapper = dict(optimizer=dict(weight_decay=0.01))
