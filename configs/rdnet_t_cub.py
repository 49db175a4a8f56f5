_base_ = './_base_/transfer.py'

data_preprocessor = dict(num_classes=200)
model = dict(head=dict(num_classes=200))
data = dict(type='CUB', data_root='data/CUB_200_2011')
train_dataloader = dict(dataset=dict(data, split='train'))
val_dataloader = test_dataloader = dict(dataset=dict(data, split='test'))
