_base_ = './_base_/transfer.py'

data_preprocessor = dict(num_classes=1010)
model = dict(head=dict(num_classes=1010))
data = dict(_delete_=True, type='INaturalist', data_root='data/inat2019')
train_dataloader = dict(
    dataset=dict(data, ann_file='train2019.json', pipeline=_base_.train_pipeline)
)
val_dataloader = test_dataloader = dict(
    dataset=dict(data, ann_file='val2019.json', pipeline=_base_.test_pipeline)
)
