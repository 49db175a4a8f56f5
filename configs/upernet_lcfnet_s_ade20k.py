# No LCFNet weights exist, so the backbone starts from ResNet-50-D's. We chose the recipe.
_base_ = './_base_/upernet_ade20k.py'

from rdnet_mm.nn import lcfnet_channels

channels = lcfnet_channels('small')
model = dict(
    backbone=dict(
        type='mmpretrain.LCFNet',
        arch='small',
        norm_cfg=dict(type='SyncBN'),
        drop_path_rate=0.1,
        init_cfg=dict(type='Pretrained', checkpoint='hf://timm/resnet50d.ra2_in1k'),
    ),
    decode_head=dict(in_channels=channels),
    auxiliary_head=dict(in_channels=channels[2]),
)
optim_wrapper = dict(optimizer=dict(lr=2e-4), paramwise_cfg=dict(decay_rate=0.9, rule='textbook'))
