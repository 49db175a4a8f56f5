# A narrow RDNet from random weights, on CIFAR-10 as a folder per class under train/ and val/.
_base_ = '../../configs/demo/cls.py'

data_preprocessor = dict(num_classes=10)
model = dict(head=dict(num_classes=10), train_cfg=None)

read, pack = dict(type='LoadImageFromFile'), dict(type='PackInputs')
double = dict(type='Resize', scale=64)
shift, flip = dict(type='RandomCrop', crop_size=32, padding=4), dict(type='RandomFlip', prob=0.5)
train_dataloader = dict(
    batch_size=50,
    dataset=dict(data_root='data/cifar10', pipeline=[read, shift, flip, double, pack]),
)
val_dataloader = test_dataloader = dict(
    dataset=dict(data_root='data/cifar10', pipeline=[read, double, pack])
)

total_batch = 50
max_steps = 800
train_cfg = dict(val_interval=10)
optim_wrapper = dict(optimizer=dict(lr=2e-3))
