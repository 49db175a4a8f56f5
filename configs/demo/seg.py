# UperNet + RDNet, narrow enough to learn generated shapes in a minute on a CPU.
_base_ = '../upernet_rdnet_t_ade20k.py'

from rdnet_mm.nn import rdnet_channels

arch = dict(stem_channels=24, growth_rates=(12, 16, 24, 32), depths=(2, 2, 2, 1))
channels = rdnet_channels(arch)
model = dict(
    data_preprocessor=dict(size=(96, 96)),
    backbone=dict(arch=dict(arch, _delete_=True), init_cfg=None, layer_scale_init_value=1.0),
    decode_head=dict(in_channels=channels, channels=32, num_classes=4),
    auxiliary_head=dict(in_channels=channels[2], channels=32, num_classes=4),
)

load = [dict(type='LoadImageFromFile'), dict(type='LoadAnnotations')]
pack = dict(type='PackSegInputs')
shapes = dict(
    type='BaseSegDataset',
    data_root='shapes',
    img_suffix='.png',
    metainfo=dict(classes=('background', 'disc', 'square', 'triangle')),
)
train_dataloader = dict(
    batch_size=8,
    num_workers=0,
    persistent_workers=False,
    dataset=dict(
        shapes,
        data_prefix=dict(img_path='images/train', seg_map_path='masks/train'),
        pipeline=[*load, dict(type='RandomFlip', prob=0.5), pack],
    ),
)
val_dataloader = test_dataloader = dict(
    num_workers=0,
    persistent_workers=False,
    dataset=dict(
        shapes,
        data_prefix=dict(img_path='images/val', seg_map_path='masks/val'),
        pipeline=[*load, pack],
    ),
)

total_batch = 8
max_steps = 600
train_cfg = dict(val_interval=150)
optim_wrapper = dict(optimizer=dict(lr=4e-3), paramwise_cfg=dict(decay_rate=1.0))
randomness = dict(seed=0)
