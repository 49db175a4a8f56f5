# Mask R-CNN for 36 epochs, as RDNet's authors trained it. The augmentation and the schedule are
# those of mmdet's ConvNeXt config.
_base_ = ['mmdet::convnext/mask-rcnn_convnext-t-p4-w7_fpn_amp-ms-crop-3x_coco.py', './coco.py']

custom_imports = dict(imports=['rdnet_mm.plugin'])
model = _base_.pop('shared_model')
model.update(type='FusedMaskRCNN', roi_head=dict(type='BatchedStandardRoIHead'))
optim_wrapper = _base_.pop('shared_optim_wrapper')
optim_wrapper.update(
    optimizer=dict(lr=3e-4), paramwise_cfg=dict(decay_rate=0.95, rule='rdnet_release')
)
param_scheduler = _base_.param_scheduler
param_scheduler[0].end = 1500
