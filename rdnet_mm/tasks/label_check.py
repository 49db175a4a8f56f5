"""Find a label that the model has no class for, before its sample reaches the GPU.

On a GPU such a label ends in a device-side assert, which names no file and breaks CUDA for
the rest of the process.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from rdnet_mm.compat.classes import imported_classes
from rdnet_mm.errors import UserError

#: Pairs of (number of classes, `ignore_index`).
Ranges = set[tuple[int, int | None]]


class LabelCheck:
    """Raises a `UserError` for a training sample with a label outside the model's classes.

    Args:
        named_classes: How many classes the data set names, used if a classifier's head does not.
    """

    def __init__(self, model: nn.Module, named_classes: int = 0) -> None:
        # STDC's detail head turns the masks into two classes itself.
        self.pixels: Ranges = {
            (max(_class_count(head), 2), getattr(head, 'ignore_index', 255))
            for head in _heads(model, 'decode_head', 'auxiliary_head', 'semantic_head')
            if not isinstance(head, imported_classes('mmseg.models.STDCHead'))
        }
        objects = map(_class_count, _heads(model, 'bbox_head', 'mask_head', 'panoptic_head'))
        self.objects: Ranges = {(most, None)} if (most := max(objects, default=0)) else set()
        images = max(map(_class_count, _heads(model, 'head')), default=named_classes)
        self.images: Ranges = {(max(images, 2), -100)} if images else set()

    def __call__(self, sample: Any) -> None:
        labels = sample.get('data_samples') if isinstance(sample, Mapping) else None
        if labels is None or not hasattr(labels, 'metainfo') or 'text' in labels:
            return  # with a text prompt, the classes come from the prompt
        image = labels.get('img_path') or f'Sample {labels.get("sample_idx")}'
        if 'gt_sem_seg' in labels:
            mask = labels.gt_sem_seg.get('data', labels.gt_sem_seg.get('sem_seg'))
            _check(mask, self.pixels, labels.get('seg_map_path') or image)
        if 'gt_instances' in labels:
            _check(labels.gt_instances.get('labels'), self.objects, image)
        _check(labels.get('gt_label'), self.images, image)


def _heads(model: nn.Module, *names: str) -> Iterator[nn.Module]:
    """The modules under one of `names`, alone or in a list, that state a number of classes."""
    for path, module in model.named_modules():
        name = path.rstrip('0123456789').removesuffix('.').rpartition('.')[2]
        if name in names and 'backbone' not in path and _class_count(module):
            yield module


def _class_count(head: nn.Module) -> int:
    panoptic = getattr(head, 'num_things_classes', 0) + getattr(head, 'num_stuff_classes', 0)
    return panoptic or getattr(head, 'num_classes', None) or 0


def _check(labels: Any, ranges: Ranges, file: str) -> None:
    if not isinstance(labels, Tensor) or labels.is_floating_point():
        return
    values = labels.numpy()
    for classes, ignored in ranges:
        wrong = values[(values < 0) | (values >= classes)]
        if len(wrong := wrong[wrong != ignored]):
            raise UserError(
                f'{file} has the label {wrong[0]}, but the model has {classes} classes, numbered '
                f'0 to {classes - 1}. Correct the label or `num_classes`, then `--resume`. '
                '`rdnet-mm check CONFIG` lists every such file.'
            )
