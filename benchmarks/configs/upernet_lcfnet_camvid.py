# The whole LCFNet-S, warm-started, under a narrow UperNet on half-size CamVid.
_base_ = './upernet_rdnet_camvid.py'

from rdnet_mm.nn import lcfnet_channels

channels = lcfnet_channels('small')
model = dict(
    backbone=dict(
        _delete_=True,
        type='mmpretrain.LCFNet',
        out_indices=(0, 1, 2, 3),
        init_cfg=dict(type='Pretrained', checkpoint='hf://timm/resnet50d.ra2_in1k'),
    ),
    decode_head=dict(in_channels=channels, channels=64),
    auxiliary_head=dict(in_channels=channels[2]),
)
total_batch = 4
max_steps = 160
optim_wrapper = dict(optimizer=dict(lr=1e-3))
