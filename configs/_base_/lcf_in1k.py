# LCFNet on ImageNet-1k. The paper specifies 300 epochs, batch 512, cosine decay, Mixup, CutMix and
# RandAugment. For everything else, we chose the values of RDNet's recipe.
_base_ = './in1k.py'

model = dict(
    backbone=dict(_delete_=True, type='LCFNet', out_indices=(0, 1, 2, 3), drop_path_rate=0.1),
    neck=dict(type='LCFNeck'),
    head=dict(
        _delete_=True,
        type='LCFHead',
        num_classes=1000,
        loss=dict(type='DecorrelationLoss', weight=-0.7, label_smoothing=0.1),
    ),
)
val_evaluator = test_evaluator = [dict(type='Accuracy', topk=(1, 5)), dict(type='DiversityMetric')]
