# Mask R-CNN + RDNet, narrow enough to learn generated shapes in a minute or two on a CPU.
_base_ = '../mask_rcnn_rdnet_t_1x_coco.py'

from rdnet_mm.nn import rdnet_channels

arch = dict(stem_channels=24, growth_rates=(12, 16, 24, 32), depths=(2, 2, 2, 1))
width = 32
model = dict(
    backbone=dict(arch=dict(arch, _delete_=True), init_cfg=None, layer_scale_init_value=1.0),
    neck=dict(in_channels=rdnet_channels(arch), out_channels=width),
    rpn_head=dict(in_channels=width, feat_channels=width, anchor_generator=dict(scales=[4])),
    roi_head=dict(
        bbox_roi_extractor=dict(out_channels=width),
        bbox_head=dict(in_channels=width, fc_out_channels=128, num_classes=3),
        mask_roi_extractor=dict(out_channels=width),
        mask_head=dict(in_channels=width, conv_out_channels=width, num_convs=2, num_classes=3),
    ),
    train_cfg=dict(rpn_proposal=dict(nms_pre=100, max_per_img=50), rcnn=dict(sampler=dict(num=32))),
    test_cfg=dict(rpn=dict(nms_pre=100, max_per_img=50), rcnn=dict(max_per_img=10)),
)

load = [dict(type='LoadImageFromFile'), dict(type='Resize', scale_factor=1.0)]
load.append(dict(type='LoadAnnotations', with_mask=True))
pack = dict(type='PackDetInputs')
shapes = dict(data_root='shapes', metainfo=dict(classes=('disc', 'square', 'triangle')))
train_dataloader = dict(
    batch_size=4,
    num_workers=0,
    persistent_workers=False,
    dataset=dict(
        shapes,
        ann_file='train.json',
        data_prefix=dict(img='train'),
        pipeline=[*load, dict(type='RandomFlip', prob=0.5), pack],
    ),
)
val_dataloader = test_dataloader = dict(
    num_workers=0,
    persistent_workers=False,
    dataset=dict(shapes, ann_file='val.json', data_prefix=dict(img='val'), pipeline=[*load, pack]),
)
val_evaluator = test_evaluator = dict(ann_file='shapes/val.json')

total_batch = 4
max_steps = 300
optim_wrapper = dict(optimizer=dict(lr=3e-3), paramwise_cfg=dict(decay_rate=1.0))
param_scheduler = _base_.param_scheduler
param_scheduler[0].end = 100
randomness = dict(seed=0)
