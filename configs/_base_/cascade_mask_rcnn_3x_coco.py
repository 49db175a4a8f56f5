# Cascade Mask R-CNN for 36 epochs, as RDNet's authors trained it. The heads and the schedule are
# those of mmdet's ConvNeXt config.
_base_ = [
    'mmdet::convnext/cascade-mask-rcnn_convnext-t-p4-w7_fpn_4conv1fc-giou_amp-ms-crop-3x_coco.py',
    './coco.py',
]

custom_imports = dict(imports=['rdnet_mm.plugin'])
model = _base_.pop('shared_model')
model.update(type='FusedCascadeRCNN', roi_head=dict(type='BatchedCascadeRoIHead'))
model.roi_head.bbox_head = [
    dict(head, conv_cfg=dict(type='FastConv2d', channels_last=True))
    for head in _base_.model.roi_head.bbox_head
]
optim_wrapper = _base_.pop('shared_optim_wrapper')
optim_wrapper.update(optimizer=dict(lr=8e-5), paramwise_cfg=dict(rule='rdnet_release'))
