"""Batches and helpers for comparing the fast detection parts with mmdet's."""

from copy import deepcopy

import numpy as np
import torch
from mmdet.models.task_modules import RandomSampler
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmdet.structures.mask import BitmapMasks, PolygonMasks
from mmengine.config import ConfigDict
from mmengine.registry import DefaultScope
from mmengine.structures import InstanceData

#: (height, width) of three images, in a batch that is padded to 96×128.
SHAPES = (90, 120), (60, 128), (96, 50)
STRIDES = 4, 8, 16, 32, 64


def random_boxes(count, shape):
    size = torch.tensor(shape[::-1])
    corners = torch.rand(count, 2) * size * 0.6
    return torch.cat([corners, corners + (0.05 + 0.35 * torch.rand(count, 2)) * size], dim=1)


def data_samples(counts, device, polygons=False, classes=3):
    """An image of each of `SHAPES`, with triangles for masks and two regions to ignore."""
    samples = []
    for count, shape in zip(counts, SHAPES, strict=True):
        boxes = random_boxes(count, shape)
        masks = PolygonMasks(
            [[np.array([a, b, c, b, a, d])] for a, b, c, d in boxes.tolist()], *shape
        )
        masks = masks if polygons else BitmapMasks(masks.to_ndarray().astype(np.uint8), *shape)
        sample = DetDataSample(
            metainfo=dict(img_shape=shape, pad_shape=tuple(side + -side % 32 for side in shape)),
            gt_instances=InstanceData(
                bboxes=boxes, labels=torch.randint(classes, (count,)), masks=masks
            ),
            ignored_instances=InstanceData(bboxes=random_boxes(2, shape)),
        )
        samples.append(sample.to(device))
    return samples


def feature_maps(channels, device):
    sizes = [(-(-96 // stride), 128 // stride) for stride in STRIDES]
    return [torch.randn(3, channels, *size).to(device).requires_grad_() for size in sizes]


def both(fast, stock, cfg, device):
    """A part of each type, with the same weights."""
    with DefaultScope.overwrite_default_scope('mmdet'):
        parts = [MODELS.build(ConfigDict(deepcopy(cfg), type=kind)) for kind in (fast, stock)]
    parts[1].load_state_dict(parts[0].state_dict())
    return [part.to(device) for part in parts]


def fix_sampling(monkeypatch):
    """Have mmdet's sampler and ours draw the same boxes, by one table of keys."""
    keys = torch.randperm(2**16) / 2**16

    def choose(_, gallery, count):
        return gallery[keys.to(gallery.device)[gallery].topk(count).indices]

    monkeypatch.setattr(RandomSampler, 'random_choice', choose)
    monkeypatch.setattr(
        'rdnet_mm.ops.detection.matching._random_keys',
        lambda like: keys[: like.shape[1]].to(like.device).expand(like.shape),
    )


def totals(losses):
    """Each loss as one number, as the runner logs it."""
    return {
        name: sum(x.sum() for x in (v if isinstance(v, list) else [v]))
        for name, v in losses.items()
    }


def with_gradients(losses, part, maps):
    """The totals, and the gradients of their sum for `maps` and the parameters of `part`."""
    losses, inputs = totals(losses), [*maps, *part.parameters()]
    total = sum(value for name, value in losses.items() if 'loss' in name)
    found = torch.autograd.grad(total, inputs, allow_unused=True)
    return losses, [
        torch.zeros_like(x) if g is None else g for x, g in zip(inputs, found, strict=True)
    ]
