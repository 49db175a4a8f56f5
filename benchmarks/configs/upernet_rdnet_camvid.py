# A narrow UperNet + RDNet from random weights, on half-size CamVid in the SegNet folders.
_base_ = '../../configs/demo/seg.py'

classes = [
    'sky',
    'building',
    'pole',
    'road',
    'pavement',
    'tree',
    'sign',
    'fence',
    'car',
    'pedestrian',
    'bicyclist',
]
void = 11
head = dict(num_classes=len(classes), ignore_index=void)
model = dict(
    data_preprocessor=dict(size=(128, 128), seg_pad_val=void),
    decode_head=head,
    auxiliary_head=head,
)

read, label = dict(type='LoadImageFromFile'), dict(type='LoadAnnotations')
camvid = dict(data_root='data/camvid', metainfo=dict(classes=classes), ignore_index=void)
train_dataloader = dict(
    dataset=dict(
        camvid,
        data_prefix=dict(img_path='train', seg_map_path='trainannot'),
        pipeline=[
            read,
            label,
            dict(type='RandomResize', scale=(240, 180), ratio_range=(0.8, 1.3), keep_ratio=True),
            dict(type='RandomCrop', crop_size=(128, 128)),
            dict(type='RandomFlip', prob=0.5),
            dict(type='PhotoMetricDistortion'),
            dict(type='PackSegInputs'),
        ],
    )
)
val_dataloader = test_dataloader = dict(
    dataset=dict(
        camvid,
        data_prefix=dict(img_path='val', seg_map_path='valannot'),
        pipeline=[read, dict(type='Resize', scale=(240, 180)), label, dict(type='PackSegInputs')],
    )
)
val_evaluator = test_evaluator = dict(ignore_index=void)
max_steps = 400
train_cfg = dict(val_interval=200)
