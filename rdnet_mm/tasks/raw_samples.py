"""Load a data set's samples as its own pipeline does, but with no resizing or augmentation."""

from copy import copy
from typing import Any

import numpy as np

from rdnet_mm.data.images import size_mismatch
from rdnet_mm.data.labels import Labels
from rdnet_mm.data.run_lengths import are_large
from rdnet_mm.errors import UserError
from rdnet_mm.tasks.crops import CropAround
from rdnet_mm.tasks.transforms import LoadImage, with_our_reader


class RawLoader:
    """Runs the `Load*` steps of a data set's pipeline on one of its data infos.

    The result's 'img' has the file's own dtype and band order, if our reader can read it.

    Args:
        cropped: Also crop around a label, if the pipeline does.
    """

    def __init__(self, dataset: Any, cropped: bool = False) -> None:
        steps = (with_our_reader(getattr(s, 'step', s)) for s in dataset.pipeline.transforms)
        self.steps = [
            step
            for step in steps
            if type(step).__name__.startswith('Load') or (cropped and isinstance(step, CropAround))
        ]

    def __call__(self, results: dict[str, Any]) -> dict[str, Any]:
        stated = results.get('height', 0), results.get('width', 0)
        for step in self.steps:
            if type(step) is LoadImage and '://' not in str(results['img_path']):
                results['img'] = step.read(results['img_path'])
                results['img_shape'] = results['ori_shape'] = results['img'].shape[:2]
            elif isinstance(step, CropAround):
                results, stated = step.crop(results, on_label=True), (0, 0)
            else:
                results = _without_huge_masks(step, results)(results)
            if all(stated) and 'img' in results and (size := results['img'].shape[:2]) != stated:
                raise UserError(size_mismatch(results['img_path'], size, 'its annotation', stated))
        return results


def _without_huge_masks(step: Any, results: dict[str, Any]) -> Any:
    """`step`, or a copy that loads only boxes if a mask for each object would fill the memory."""
    count, shape = len(results.get('instances', ())), results.get('ori_shape', (0, 0))
    if getattr(step, 'with_mask', False) and are_large(count, shape):
        step = copy(step)
        step.with_mask = False
    return step


def labels_of(results: dict[str, Any]) -> Labels:
    if 'gt_bboxes' in results:
        boxes = np.asarray(getattr(results['gt_bboxes'], 'tensor', results['gt_bboxes']))
        masks = results['gt_masks'].to_ndarray().astype(bool) if 'gt_masks' in results else None
        return Labels(classes=results['gt_bboxes_labels'], boxes=boxes, masks=masks)
    if 'gt_seg_map' in results:
        return Labels(pixels=results['gt_seg_map'])
    return Labels(classes=np.atleast_1d(results['gt_label']) if 'gt_label' in results else None)
