_base_ = './_base_/transfer.py'

data_preprocessor = dict(num_classes=8142)
model = dict(head=dict(num_classes=8142))
data = dict(_delete_=True, type='INaturalist', data_root='data/inat2018')
train_dataloader = dict(
    dataset=dict(data, ann_file='train2018.json', pipeline=_base_.train_pipeline)
)
val_dataloader = test_dataloader = dict(
    dataset=dict(data, ann_file='val2018.json', pipeline=_base_.test_pipeline)
)
