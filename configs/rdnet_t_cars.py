_base_ = './_base_/transfer.py'

data_preprocessor = dict(num_classes=196)
model = dict(head=dict(num_classes=196))
data = dict(type='StanfordCars', data_root='data/stanford_cars')
train_dataloader = dict(dataset=dict(data, split='train'))
val_dataloader = test_dataloader = dict(dataset=dict(data, split='test'))
