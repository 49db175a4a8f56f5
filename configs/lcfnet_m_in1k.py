_base_ = './_base_/lcf_in1k.py'

from rdnet_mm.data.pipelines import timm_test_pipeline
from rdnet_mm.nn import lcfnet_channels

channels = lcfnet_channels('medium')
model = dict(
    backbone=dict(arch='medium'),
    neck=dict(in_channels=channels),
    head=dict(in_channels=channels[-1], num_subnets=5),
)

train_pipeline = _base_.train_pipeline
train_pipeline[1].scale = 256
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
test_pipeline = timm_test_pipeline(256, crop_ratio=0.9)
val_dataloader = test_dataloader = dict(dataset=dict(pipeline=test_pipeline))
