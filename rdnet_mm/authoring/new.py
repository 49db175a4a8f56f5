"""A config for a user's own data: a stock config, our backbone, and settings sized to the data."""

from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.config import Config

from rdnet_mm.authoring.swap import swap
from rdnet_mm.cfg.read import read_config
from rdnet_mm.cfg.walk import nodes
from rdnet_mm.data.formats.coco import COCO_LIMIT
from rdnet_mm.data.survey import Survey

Steps = list[Any]

#: For each task: the data set class, the epochs to aim for, the largest batch, and the metric.
TASKS = {
    'seg': ('MaskFolderDataset', 100, 16, 'mIoU'),
    'det': ('CocoFileDataset', 36, 16, 'coco/bbox_mAP'),
    'cls': ('ClassFolderDataset', 30, 64, 'accuracy/top1'),
}
STEP_RANGE = 200, 160_000


def base_for(found: Survey) -> str:
    if found.task == 'det':
        family = 'mask' if found.has_masks else 'faster'
        return f'mmdet::{family}_rcnn/{family}-rcnn_r50_fpn_1x_coco.py'
    return {
        'seg': 'mmseg::upernet/upernet_r50_4xb4-160k_ade20k-512x512.py',
        'cls': 'mmpretrain::resnet/resnet50_8xb32_in1k.py',
    }[found.task]


def config_for(found: Survey, root: Path, backbone: str, ignore_exif: bool) -> tuple[Config, str]:
    """The config, and a line about its input size and schedule."""
    cfg = swap(read_config(base_for(found)), backbone).cfg
    for node in nodes([cfg.model, cfg.get('data_preprocessor')]):
        if 'num_classes' in node:
            node['num_classes'] = len(found.classes)
    short, long = (int(side) for side in np.median(np.sort(found.sizes, axis=1), axis=0))
    read = {'type': 'LoadImageFromFile'}
    if ignore_exif:
        read['color_type'] = 'color_ignore_orientation'
    adapt = {'seg': _segmentation, 'det': _detection, 'cls': _classification}[found.task]
    train, test, size = adapt(cfg, found, short, long)

    shared = {'type': TASKS[found.task][0], 'data_root': str(root)}
    shared_meta = {'metainfo': {'classes': found.classes}}
    scored = 'test' if 'test' in found.arguments else 'val'
    for loader, split in ('train', 'train'), ('val', 'val'), ('test', scored):
        pipeline = [read, *(train if split == 'train' else test)]
        dataset = {**shared, **found.arguments[split], **shared_meta, 'pipeline': pipeline}
        cfg[f'{loader}_dataloader'].dataset = dataset | (
            {} if split == 'train' else {'test_mode': True}
        )
    cfg.data_root = str(root)
    cfg.test_pipeline = [read, *test]  # mmseg's `inference_model` reads this one
    if found.task == 'det':  # an image with no object teaches what the background looks like
        cfg.train_dataloader.dataset.filter_cfg = None
    return cfg, f'{size}; {_schedule(cfg, found)}'


def _schedule(cfg: Config, found: Survey) -> str:
    _, epochs, largest, metric = TASKS[found.task]
    images = found.images['train']
    total = int(np.clip(2 ** int(np.log2(max(images / 4, 1))), 2, largest))
    steps = int(np.clip(ceil(epochs * images / total / 100) * 100, *STEP_RANGE))
    cfg.total_batch = total
    cfg.auto_scale_lr = {'enable': False, 'base_batch_size': total}
    cfg.train_dataloader.batch_size = min(cfg.train_dataloader.batch_size, total)
    cfg.auto_loader = {key: cfg.train_dataloader[key] for key in ('batch_size', 'num_workers')}
    cfg.train_dataloader.sampler = {'type': 'InfiniteSampler', 'shuffle': True}
    cfg.optim_wrapper.type = 'AutoAmpOptimWrapper'
    cfg.param_scheduler = [
        {
            'type': 'LinearLR',
            'start_factor': 1e-3,
            'end': min(steps // 20, 1500),
            'by_epoch': False,
        },
        {'type': 'PolyLR', 'power': 1.0, 'by_epoch': False},
    ]
    cfg.train_cfg = {'type': 'IterBasedTrainLoop', 'max_iters': steps, 'val_interval': steps // 10}
    cfg.log_processor = {**(cfg.get('log_processor') or {}), 'by_epoch': False}
    cfg.default_hooks.logger.log_metric_by_epoch = False
    cfg.default_hooks.checkpoint.update(
        by_epoch=False, interval=steps // 10, max_keep_ckpts=2, save_best=metric, rule='greater'
    )
    return f'{steps:,} steps of {total} images ({steps * total / images:.0f} epochs)'


def _multiple_of_32(value: float, lowest: int, highest: int) -> int:
    return int(np.clip(value // 32 * 32, lowest, highest))


def _segmentation(cfg: Config, found: Survey, short: int, long: int) -> tuple[Steps, Steps, str]:
    factor = float(np.clip(short, 64, 1024)) / short
    scale = round(long * factor), round(short * factor)
    crop = _multiple_of_32(scale[1], 64, 512)
    cfg.model.data_preprocessor.size = (crop, crop)
    cfg.model.test_cfg = {
        'mode': 'slide',
        'crop_size': (crop, crop),
        'stride': (crop * 2 // 3,) * 2,
    }
    pack = {'type': 'PackSegInputs'}
    train = [
        {'type': 'LoadMask'},
        {'type': 'RandomResize', 'scale': scale, 'ratio_range': (0.5, 2.0), 'keep_ratio': True},
        {'type': 'FastRandomCrop', 'crop_size': (crop, crop), 'cat_max_ratio': 0.75},
        {'type': 'RandomFlip', 'prob': 0.5},
        {'type': 'PhotoMetricDistortion'},
        pack,
    ]
    test = [{'type': 'Resize', 'scale': scale, 'keep_ratio': True}, {'type': 'LoadMask'}, pack]
    cfg.tta_pipeline = None  # the base's would read the masks as ADE20K's; `--tta` then flips
    return train, test, f'crops of {crop}×{crop} from images of about {scale[0]}×{scale[1]}'


def _detection(cfg: Config, found: Survey, short: int, long: int) -> tuple[Steps, Steps, str]:
    side = _multiple_of_32(short * 1.5, 128, 800)
    scale = min(round(long * side / short), 1333), side
    labels = {'type': 'LoadAnnotations', 'with_bbox': True, 'with_mask': found.has_masks}
    train = [
        labels,
        {'type': 'RandomResize', 'scale': scale, 'ratio_range': (0.7, 1.1), 'keep_ratio': True},
        {'type': 'RandomFlip', 'prob': 0.5},
        {'type': 'PackDetInputs'},
    ]
    pack = cfg.test_dataloader.dataset.pipeline[-1]
    test = [{'type': 'Resize', 'scale': scale, 'keep_ratio': True}, labels, pack]
    for metric in cfg.val_evaluator, cfg.test_evaluator:
        metric.update(type='CocoFileMetric', ann_file=None)  # it follows the data set
    if found.most_objects > COCO_LIMIT:
        _keep_more_boxes(cfg.model, ceil(1.5 * found.most_objects / 100) * 100)
    return train, test, f'images of up to {scale[0]}×{scale[1]}'


def _keep_more_boxes(model: Any, most: int) -> None:
    """Let the detector give `most` boxes for an image, from twice as many proposals."""
    model.test_cfg.rcnn.max_per_img = most
    for proposals in model.train_cfg.rpn_proposal, model.test_cfg.rpn:
        proposals.max_per_img = max(proposals.max_per_img, 2 * most)
        proposals.nms_pre = max(proposals.nms_pre, 4 * most)


def _classification(cfg: Config, found: Survey, short: int, long: int) -> tuple[Steps, Steps, str]:
    size = _multiple_of_32(short, 64, 224)
    resize = {'backend': 'pillow', 'interpolation': 'bicubic'}
    train = [
        {'type': 'RandomResizedCrop', 'scale': size, 'crop_ratio_range': (0.35, 1.0), **resize},
        {'type': 'RandomFlip', 'prob': 0.5},
        {'type': 'PackInputs'},
    ]
    test = [
        {'type': 'ResizeEdge', 'scale': int(size / 0.9), **resize},
        {'type': 'RoundedCenterCrop', 'crop_size': size},
        {'type': 'PackInputs'},
    ]
    topk = (1, 5) if len(found.classes) > 5 else (1,)
    cfg.model.head.topk = cfg.val_evaluator.topk = cfg.test_evaluator.topk = topk
    cfg.model.head.loss = {'type': 'LabelSmoothLoss', 'label_smooth_val': 0.1}
    return train, test, f'crops of {size}×{size}'
