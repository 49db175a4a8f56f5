# A narrow Mask R-CNN + RDNet, trained and scored on the first four images of COCO's train split.
_base_ = '../../configs/demo/det.py'

model = dict(
    roi_head=dict(bbox_head=dict(num_classes=80), mask_head=dict(num_classes=80)),
    train_cfg=dict(
        rpn_proposal=dict(nms_pre=300, max_per_img=150), rcnn=dict(sampler=dict(num=96))
    ),
    test_cfg=dict(rpn=dict(nms_pre=300, max_per_img=150), rcnn=dict(max_per_img=50)),
)

read, resize = (
    dict(type='LoadImageFromFile'),
    dict(type='Resize', scale=(320, 240), keep_ratio=True),
)
label, pack = dict(type='LoadAnnotations', with_mask=True), dict(type='PackDetInputs')
few = dict(
    data_root='data/coco',
    ann_file='annotations/instances_train2017.json',
    data_prefix=dict(img='train2017'),
    metainfo=None,
    indices=4,
)
train_dataloader = dict(dataset=dict(few, pipeline=[read, label, resize, pack]))
val_dataloader = test_dataloader = dict(dataset=dict(few, pipeline=[read, resize, label, pack]))
val_evaluator = test_evaluator = dict(ann_file='data/coco/annotations/instances_train2017.json')

total_batch = 2
max_steps = 400
train_cfg = dict(max_epochs=200, val_interval=100)
param_scheduler = [
    dict(type='LinearLR', start_factor=0.01, end=30, by_epoch=False),
    dict(type='MultiStepLR', milestones=[170]),
]
default_hooks = dict(checkpoint=dict(interval=100))
