# No LCFNet weights exist, so the backbone starts from ResNet-50-D's. We chose the recipe.
_base_ = './_base_/cascade_mask_rcnn_3x_coco.py'

from rdnet_mm.nn import lcfnet_channels

model = dict(
    backbone=dict(
        _delete_=True,
        type='mmpretrain.LCFNet',
        arch='small',
        out_indices=(0, 1, 2, 3),
        norm_cfg=dict(type='SyncBN'),
        drop_path_rate=0.1,
        init_cfg=dict(type='Pretrained', checkpoint='hf://timm/resnet50d.ra2_in1k'),
    ),
    neck=dict(in_channels=lcfnet_channels('small')),
)
optim_wrapper = dict(optimizer=dict(lr=2e-4), paramwise_cfg=dict(decay_rate=0.95, rule='textbook'))
