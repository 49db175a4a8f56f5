# LCFNet on CIFAR-100. Every block's output is pooled to 8×8, and eight sub-networks read them all.
_base_ = [
    'mmpretrain::_base_/datasets/cifar100_bs16.py',
    'mmpretrain::_base_/default_runtime.py',
]

custom_imports = dict(imports=['rdnet_mm.plugin'])
runner_type = 'RecipeRunner'
total_batch = 64
auto_scale_lr = dict(enable=False, base_batch_size=total_batch)
# On a GPU, the runner chooses these two settings of `train_dataloader` automatically. To choose one
# yourself, give it a different value in `train_dataloader`.
auto_loader = dict(batch_size=64, num_workers=2)

model = dict(
    type='ImageClassifier',
    backbone=dict(type='LCFResNetCIFAR'),
    neck=dict(type='LCFNeck', size_index=-1, depth=0),
    head=dict(
        type='LCFHead',
        num_classes=100,
        num_subnets=8,
        width=128,
        groups=8,
        embed_channels=128,
        embed_groups=128,
        loss=dict(type='DecorrelationLoss', weight=-0.7),
    ),
)
train_dataloader = val_dataloader = test_dataloader = dict(batch_size=64)
val_evaluator = test_evaluator = [dict(type='Accuracy', topk=(1, 5)), dict(type='DiversityMetric')]

# The paper gives a learning rate of 1e-3. We take that for a misprint, because the training
# protocol that it follows normally uses 0.1.
optim_wrapper = dict(
    type='AutoAmpOptimWrapper',
    optimizer=dict(type='SGD', lr=0.1, momentum=0.9, weight_decay=1e-4),
)
param_scheduler = [dict(type='MultiStepLR', milestones=[150, 225], gamma=0.1)]
train_cfg = dict(by_epoch=True, max_epochs=300)
val_cfg = dict()
test_cfg = dict()
