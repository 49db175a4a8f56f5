_base_ = './_base_/mask_rcnn_1x_coco.py'

from rdnet_mm.nn import rdnet_channels

model = dict(
    backbone=dict(
        arch='base',
        drop_path_rate=0.3,
        init_cfg=dict(type='Pretrained', checkpoint='hf://naver-ai/rdnet_base.nv_in1k'),
    ),
    neck=dict(in_channels=rdnet_channels('base')),
)
