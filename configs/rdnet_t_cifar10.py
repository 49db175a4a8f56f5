_base_ = './_base_/transfer.py'

data_preprocessor = dict(num_classes=10)
model = dict(head=dict(num_classes=10))
data = dict(type='CIFAR10', data_root='data/cifar10')
# CIFAR supplies RGB arrays, but the rest of the pipeline expects BGR, as `LoadImageFromFile` gives.
to_bgr = dict(type='SwapRedAndBlue')
train_dataloader = dict(
    dataset=dict(data, split='train', pipeline=[to_bgr, *_base_.train_pipeline[1:]])
)
val_dataloader = test_dataloader = dict(
    dataset=dict(data, split='test', pipeline=[to_bgr, *_base_.test_pipeline[1:]])
)
