"""Build the training sample that needs the most memory, for `--batch-size auto` to measure."""

import heapq
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from rdnet_mm.cfg.walk import nodes
from rdnet_mm.tasks.dataset_check import spread

#: How many images of each extreme kind are tried, and how often each goes through the pipeline.
EXTREMES, DRAWS = 8, 4


def heaviest_sample(loader: Any, model_cfg: Any) -> dict[str, Any]:
    """A sample that costs at least as much memory as any that training will meet.

    For a detector that is the most crowded image, padded to the largest shape that a batch can
    take, with its objects repeated until they fill the RoI head's quota of positive samples.
    `loader` is the training loop's `TrainLoader`.
    """
    largest: Any = None
    crowded: Any = None
    shapes = set()
    for sample in loader.samples(_extreme_images(loader.dataset)):
        if largest is None or input_size(sample) > input_size(largest):
            largest = sample
        if _object_count(sample) > _object_count(crowded):
            crowded = sample
        shapes.add(getattr(sample['inputs'], 'shape', ())[-2:])
    if crowded is None:
        return largest

    if len(shapes) > 1:  # a batch with a tall image and a wide one is padded to a square
        side, (height, width) = max(map(max, shapes)), crowded['inputs'].shape[-2:]
        crowded['inputs'] = F.pad(crowded['inputs'], (0, side - width, 0, side - height))
    samplers = (node for node in nodes(model_cfg) if {'num', 'pos_fraction'} <= node.keys())
    positives = max((int(node['num'] * node['pos_fraction']) for node in samplers), default=0)
    labels, count = crowded['data_samples'], _object_count(crowded)
    labels.gt_instances = labels.gt_instances[torch.arange(max(count, positives)) % count]
    return crowded


def _extreme_images(dataset: Any) -> list[int]:
    """Evenly spaced images and, for detection, the largest, most elongated and most crowded."""
    chosen = set(spread(len(dataset), EXTREMES))
    info = dataset.get_data_info(0) if hasattr(dataset, 'get_data_info') else {}
    if {'width', 'height', 'instances'} <= info.keys():
        infos = map(dataset.get_data_info, range(len(dataset)))
        facts = np.array([(i['width'], i['height'], len(i['instances'])) for i in infos])
        widths, heights, objects = facts.T
        for measure in widths * heights, np.abs(np.log(widths / heights)), objects:
            chosen.update(heapq.nlargest(EXTREMES, range(len(measure)), key=measure.__getitem__))
    return sorted(chosen) * DRAWS


def input_size(sample: Mapping[str, Any]) -> int:
    inputs = sample['inputs']
    return sum(view.numel() for view in (inputs if isinstance(inputs, list) else [inputs]))


def _object_count(sample: Mapping[str, Any] | None) -> int:
    return len(getattr(sample and sample['data_samples'], 'gt_instances', ()))


def take_largest_sizes(model: nn.Module) -> None:
    """Set mmdet's `BatchSyncRandomResize`, which runs after the pipeline, to its largest size."""
    for module in model.modules():
        settings = vars(module)
        if '_random_size_range' in settings:
            side = settings['_random_size_range'][1] * settings['_size_divisor']
            settings['_input_size'] = side, side
