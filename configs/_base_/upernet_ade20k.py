# UperNet on ADE20K, as RDNet's authors trained it: 160k steps, each of 16 crops of 512×512.
_base_ = 'mmseg::upernet/upernet_r50_4xb4-160k_ade20k-512x512.py'

custom_imports = dict(imports=['rdnet_mm.plugin'])
runner_type = 'RecipeRunner'
total_batch = 16
auto_scale_lr = dict(enable=False, base_batch_size=total_batch)
# On a GPU, the runner chooses these two settings of `train_dataloader` automatically. To choose one
# yourself, give it a different value in `train_dataloader`.
auto_loader = dict(batch_size=4, num_workers=4)

model = dict(
    type='FusedEncoderDecoder',
    pretrained=None,
    backbone=dict(_delete_=True, type='mmpretrain.RDNet', out_indices=(0, 1, 2, 3)),
    decode_head=dict(type='FusedUPerHead'),
    auxiliary_head=dict(type='FusedFCNHead'),
    test_cfg=dict(mode='slide', crop_size=(512, 512), stride=(341, 341)),
)

train_dataloader = _base_.train_dataloader
train_dataloader.dataset.pipeline[3].type = 'FastRandomCrop'

optim_wrapper = dict(
    _delete_=True,
    type='AutoAmpOptimWrapper',
    constructor='LayerDecayConstructor',
    optimizer=dict(type='AdamW', lr=8e-5, weight_decay=0.03),
    paramwise_cfg=dict(decay_rate=0.9, rule='rdnet_release'),
)
param_scheduler = [
    dict(type='LinearLR', start_factor=6e-6, end=1500, by_epoch=False),
    dict(type='PolyLR', power=1.0, eta_min=0.0, by_epoch=False),
]

# In the paper, each test-time ratio multiplies the test size, 2048×512. mmseg 1.x would multiply
# the image's original size instead, so we give the sizes explicitly.
tta_pipeline = _base_.tta_pipeline
tta_pipeline[1].transforms[0] = [
    dict(type='Resize', scale=(int(2048 * ratio), int(512 * ratio)), keep_ratio=True)
    for ratio in _base_.img_ratios
]
