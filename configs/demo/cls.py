# An RDNet classifier, narrow enough to learn generated shapes in a minute on a CPU.
_base_ = '../rdnet_t_in1k.py'

from rdnet_mm.data.pipelines import timm_test_pipeline
from rdnet_mm.nn import rdnet_channels

arch = dict(stem_channels=24, growth_rates=(12, 16, 24, 32), depths=(2, 2, 2, 1))
data_preprocessor = dict(num_classes=3)
model = dict(
    backbone=dict(arch=dict(arch, _delete_=True), layer_scale_init_value=1.0),
    head=dict(in_channels=rdnet_channels(arch)[-1], num_classes=3),
)

shapes = dict(_delete_=True, type='CustomDataset', data_root='shapes')
augment = [dict(type='LoadImageFromFile'), dict(type='RandomFlip', prob=0.5)]
train_dataloader = dict(
    batch_size=24,
    num_workers=0,
    dataset=dict(shapes, data_prefix='train', pipeline=[*augment, dict(type='PackInputs')]),
)
val_dataloader = test_dataloader = dict(
    num_workers=0,
    dataset=dict(shapes, data_prefix='val', pipeline=timm_test_pipeline(64, crop_ratio=1.0)),
)
val_evaluator = test_evaluator = dict(topk=(1,))

total_batch = 24
max_steps = 200
randomness = dict(seed=0)
