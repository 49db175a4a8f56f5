_base_ = './_base_/transfer.py'

data_preprocessor = dict(num_classes=100)
model = dict(head=dict(num_classes=100))
data = dict(type='FGVCAircraft', data_root='data/fgvc-aircraft-2013b')
train_dataloader = dict(dataset=dict(data, split='trainval'))
val_dataloader = test_dataloader = dict(dataset=dict(data, split='test'))
