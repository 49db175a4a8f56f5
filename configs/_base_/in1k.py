# ImageNet-1k from scratch, as the authors of RDNet trained it with timm. The base config supplies
# RandAugment (magnitude 9, std 0.5) and random erasing (probability 0.25).
_base_ = [
    'mmpretrain::_base_/datasets/imagenet_bs64_swin_224.py',
    'mmpretrain::_base_/default_runtime.py',
]

from rdnet_mm.data.pipelines import timm_test_pipeline

custom_imports = dict(imports=['rdnet_mm.plugin'])
runner_type = 'RecipeRunner'
total_batch = 512
auto_scale_lr = dict(enable=False, base_batch_size=total_batch)
# On a GPU, the runner chooses these two settings of `train_dataloader` automatically. To choose one
# yourself, give it a different value in `train_dataloader`.
auto_loader = dict(batch_size=64, num_workers=5)

model = dict(
    type='ImageClassifier',
    backbone=dict(type='RDNet', gap_before_final_norm=True),
    head=dict(
        type='LinearClsHead',
        num_classes=1000,
        loss=dict(type='LabelSmoothLoss', label_smooth_val=0.1),
        # This gives torch's default initial weights for `nn.Linear`, and a bias of zero.
        init_cfg=dict(
            type='Kaiming',
            layer='Linear',
            a=5**0.5,
            mode='fan_in',
            nonlinearity='leaky_relu',
            distribution='uniform',
        ),
    ),
    train_cfg=dict(augments=[dict(type='Mixup', alpha=0.8), dict(type='CutMix', alpha=1.0)]),
)

train_pipeline = _base_.train_pipeline
train_pipeline[1].update(type='TimmRandomResizedCrop', interpolation=('bilinear', 'bicubic'))
train_pipeline[3].type = 'TimmRandAugment'
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
test_pipeline = timm_test_pipeline(224, crop_ratio=0.9)
val_dataloader = test_dataloader = dict(dataset=dict(pipeline=test_pipeline))

optim_wrapper = dict(
    type='AutoAmpOptimWrapper',
    constructor='LayerDecayConstructor',
    optimizer=dict(type='AdamW', lr=1e-3, weight_decay=0.05),
)
param_scheduler = [dict(type='WarmupCosineLR', warmup_end=20, start_factor=0.1, eta_min_ratio=1e-3)]
train_cfg = dict(by_epoch=True, max_epochs=300)
val_cfg = dict()
test_cfg = dict()
