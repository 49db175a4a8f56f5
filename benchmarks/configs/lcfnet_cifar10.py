# A small LCFNet (ResNet-8, four sub-networks), on CIFAR-10 as a folder per class.
_base_ = '../../configs/lcf_resnet32_cifar100.py'

from rdnet_mm.nn import cifar_channels

channels = cifar_channels(8)
data_preprocessor = dict(num_classes=10, to_rgb=True)
model = dict(
    backbone=dict(depth=8),
    neck=dict(in_channels=channels),
    head=dict(
        in_channels=sum(channels),
        num_classes=10,
        num_subnets=4,
        width=32,
        groups=4,
        embed_channels=32,
        embed_groups=32,
    ),
)

folders = dict(_delete_=True, type='CustomDataset', data_root='data/cifar10')
read = [dict(type='LoadImageFromFile')]
train_dataloader = dict(
    num_workers=0, dataset=dict(folders, data_prefix='train', pipeline=read + _base_.train_pipeline)
)
val_dataloader = test_dataloader = dict(
    num_workers=0, dataset=dict(folders, data_prefix='val', pipeline=read + _base_.test_pipeline)
)

param_scheduler = [dict(type='MultiStepLR', milestones=[10, 15], gamma=0.1)]
train_cfg = dict(max_epochs=20, val_interval=20)
default_hooks = dict(checkpoint=dict(interval=20))
