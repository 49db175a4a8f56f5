"""Made-up batches for any task, to measure or try a model without a data set."""

from typing import Any

import numpy as np
import torch
from mmengine.structures import InstanceData, PixelData


def random_batch(
    toolbox: str, count: int, shape: tuple[int, int], classes: int, channels: int = 3
) -> dict[str, Any]:
    """`count` labelled images of (height, width) `shape`, as a data loader would give them."""
    label = {'mmseg': _segmentation, 'mmdet': _instances, 'mmpretrain': _category}[toolbox]
    samples = [label(shape, classes) for _ in range(count)]
    for sample in samples:
        sample.set_metainfo({'img_shape': shape, 'ori_shape': shape, 'scale_factor': (1.0, 1.0)})
    images = [torch.randint(256, (channels, *shape), dtype=torch.uint8) for _ in range(count)]
    return {'inputs': images, 'data_samples': samples}


def _segmentation(shape: tuple[int, int], classes: int) -> Any:
    from mmseg.structures import SegDataSample

    return SegDataSample(gt_sem_seg=PixelData(data=torch.randint(classes, (1, *shape))))


def _instances(shape: tuple[int, int], classes: int, count: int = 7) -> Any:
    """`count` is COCO's mean."""
    from mmdet.structures import DetDataSample
    from mmdet.structures.bbox import HorizontalBoxes
    from mmdet.structures.mask import BitmapMasks

    half = torch.tensor(shape[::-1]) / 2
    corners = torch.rand(count, 2) * half
    boxes = torch.cat([corners, corners + (0.1 + 0.9 * torch.rand(count, 2)) * half], dim=1)
    masks = np.zeros((count, *shape), dtype=np.uint8)
    for mask, (left, top, right, bottom) in zip(masks, boxes.int().tolist(), strict=True):
        mask[top:bottom, left:right] = 1
    labels = torch.randint(classes, (count,))
    return DetDataSample(
        gt_instances=InstanceData(
            bboxes=HorizontalBoxes(boxes), labels=labels, masks=BitmapMasks(masks, *shape)
        ),
        ignored_instances=InstanceData(bboxes=HorizontalBoxes(boxes[:0]), labels=labels[:0]),
        gt_sem_seg=PixelData(sem_seg=torch.zeros(1, *shape, dtype=torch.long)),
    )


def _category(shape: tuple[int, int], classes: int) -> Any:
    from mmpretrain.structures import DataSample

    return DataSample().set_gt_label(torch.randint(classes, (1,)))
