_base_ = './_base_/lcf_cifar100.py'

from rdnet_mm.nn import cifar_channels

channels = cifar_channels(32)
model = dict(
    backbone=dict(depth=32),
    neck=dict(in_channels=channels),
    head=dict(in_channels=sum(channels)),
)
