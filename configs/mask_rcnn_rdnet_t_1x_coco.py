_base_ = './_base_/mask_rcnn_1x_coco.py'

from rdnet_mm.nn import rdnet_channels

model = dict(
    backbone=dict(
        arch='tiny',
        drop_path_rate=0.1,
        init_cfg=dict(type='Pretrained', checkpoint='hf://naver-ai/rdnet_tiny.nv_in1k'),
    ),
    neck=dict(in_channels=rdnet_channels('tiny')),
)
