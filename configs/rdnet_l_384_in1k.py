_base_ = './rdnet_l_in1k.py'

from rdnet_mm.data.pipelines import timm_test_pipeline

load_from = 'hf://naver-ai/rdnet_large.nv_in1k'
default_hooks = dict(scale_classifier=dict(type='ScaleClassifierHook', scale=1e-3))
model = dict(backbone=dict(drop_path_rate=0.6), train_cfg=None)

train_pipeline = _base_.train_pipeline
train_pipeline[1].scale = 384
train_dataloader = dict(batch_size=16, dataset=dict(pipeline=train_pipeline))
auto_loader = dict(batch_size=16)
test_pipeline = timm_test_pipeline(384, crop_ratio=1.0)
val_dataloader = test_dataloader = dict(batch_size=16, dataset=dict(pipeline=test_pipeline))

optim_wrapper = dict(optimizer=dict(lr=2e-5, weight_decay=1e-8), paramwise_cfg=dict(decay_rate=0.7))
param_scheduler = [dict(type='WarmupCosineLR', warmup_end=5, start_factor=0.05, eta_min_ratio=0.05)]
train_cfg = dict(max_epochs=30)
