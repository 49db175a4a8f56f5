# What the COCO recipes share. Two bases cannot both set `model`, so each recipe moves it in.
runner_type = 'RecipeRunner'
total_batch = 16
# On a GPU the runner chooses these settings of the training loader, unless they are changed.
auto_loader = dict(batch_size=2, num_workers=2)

shared_model = dict(
    data_preprocessor=dict(type='FastDetDataPreprocessor', non_blocking=True),
    backbone=dict(
        _delete_=True,
        type='mmpretrain.RDNet',
        out_indices=(0, 1, 2, 3),
        out_norm_cfg=dict(type='GN', num_groups=1, eps=1e-5),
    ),
    neck=dict(type='FastFPN', norm_cfg=dict(type='SyncBN')),
    rpn_head=dict(type='SparseRPNHead'),
    roi_head=dict(
        bbox_roi_extractor=dict(type='Float32RoIExtractor'),
        mask_roi_extractor=dict(type='Float32RoIExtractor'),
        mask_head=dict(
            type='FastFCNMaskHead', conv_cfg=dict(type='FastConv2d', channels_last=True)
        ),
    ),
)
shared_optim_wrapper = dict(
    _delete_=True,
    type='AutoAmpOptimWrapper',
    constructor='LayerDecayConstructor',
    optimizer=dict(type='AdamW', weight_decay=0.05),
)
