# Mask R-CNN for 12 epochs. RDNet's authors released no 1x config, so we chose this recipe.
_base_ = ['mmdet::mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py', './coco.py']

custom_imports = dict(imports=['rdnet_mm.plugin'])
model = _base_.pop('shared_model')
model.update(type='FusedMaskRCNN', roi_head=dict(type='BatchedStandardRoIHead'))
optim_wrapper = _base_.pop('shared_optim_wrapper')
optim_wrapper.update(optimizer=dict(lr=2e-4), paramwise_cfg=dict(decay_rate=0.95))
