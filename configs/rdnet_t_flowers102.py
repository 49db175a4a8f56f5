_base_ = './_base_/transfer.py'

data_preprocessor = dict(num_classes=102)
model = dict(head=dict(num_classes=102))
data = dict(type='Flowers102', data_root='data/flowers102')
train_dataloader = dict(dataset=dict(data, split='trainval'))
val_dataloader = test_dataloader = dict(dataset=dict(data, split='test'))
