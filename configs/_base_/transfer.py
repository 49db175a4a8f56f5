# Fine-tune RDNet-T at 224×224, with ImageNet's augmentation. The paper says only that it follows
# DeiT, so we chose the optimizer's settings and the schedule.
_base_ = '../rdnet_t_in1k.py'

total_batch = 256
auto_scale_lr = dict(base_batch_size=total_batch)
model = dict(
    backbone=dict(
        drop_path_rate=0.1,
        init_cfg=dict(type='Pretrained', checkpoint='hf://naver-ai/rdnet_tiny.nv_in1k'),
    )
)
optim_wrapper = dict(optimizer=dict(lr=2e-4), paramwise_cfg=dict(decay_rate=0.9))
param_scheduler = [
    dict(type='LinearLR', start_factor=0.01, end=5, convert_to_iter_based=True),
    dict(type='CosineAnnealingLR', eta_min_ratio=0.01, begin=5, convert_to_iter_based=True),
]
train_cfg = dict(max_epochs=100, val_interval=5)
default_hooks = dict(checkpoint=dict(interval=5, max_keep_ckpts=2))
