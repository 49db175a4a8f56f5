# No LCFNet weights exist, so the backbone starts from ResNet-50-D's. We chose the recipe.
_base_ = './_base_/mask_rcnn_1x_coco.py'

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
