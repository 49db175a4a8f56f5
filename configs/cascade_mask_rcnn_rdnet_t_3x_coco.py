_base_ = './_base_/cascade_mask_rcnn_3x_coco.py'

from rdnet_mm.nn import rdnet_channels

model = dict(
    backbone=dict(
        arch='tiny',
        drop_path_rate=0.4,
        init_cfg=dict(type='Pretrained', checkpoint='hf://naver-ai/rdnet_tiny.nv_in1k'),
    ),
    neck=dict(in_channels=rdnet_channels('tiny')),
)
optim_wrapper = dict(paramwise_cfg=dict(decay_rate=0.8))
