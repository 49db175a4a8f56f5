_base_ = './rdnet_l_in1k.py'

from rdnet_mm.data.pipelines import timm_test_pipeline

# The classifier is loaded too. Its scaled-down start applies only where it is new.
load_from = 'hf://naver-ai/rdnet_large.nv_in1k'
model = dict(
    backbone=dict(drop_path_rate=0.6),
    head=dict(init_cfg=dict(type='Normal', layer='Linear', std=0.01 * 1e-3)),
    train_cfg=None,
)

train_pipeline = _base_.train_pipeline
train_pipeline[1].scale = 384
train_dataloader = dict(batch_size=16, dataset=dict(pipeline=train_pipeline))
test_pipeline = timm_test_pipeline(384, crop_ratio=1.0)
val_dataloader = test_dataloader = dict(batch_size=16, dataset=dict(pipeline=test_pipeline))

optim_wrapper = dict(optimizer=dict(lr=2e-5, weight_decay=1e-8), paramwise_cfg=dict(decay_rate=0.7))
param_scheduler = [
    dict(type='LinearLR', start_factor=0.05, end=5, convert_to_iter_based=True),
    dict(type='CosineAnnealingLR', eta_min_ratio=0.05, begin=5, convert_to_iter_based=True),
]
train_cfg = dict(max_epochs=30)
