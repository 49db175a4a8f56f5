# Settings that all the COCO recipes share. mmengine does not let two bases define the same key, and
# mmdet's base has `model` and `optim_wrapper`. So ours are called `shared_…` here, and each recipe
# renames them, as in `model = _base_.pop('shared_model')`.
runner_type = 'RecipeRunner'
total_batch = 16
# On a GPU, the runner chooses these two settings of `train_dataloader` automatically. To choose one
# yourself, give it a different value in `train_dataloader`.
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
