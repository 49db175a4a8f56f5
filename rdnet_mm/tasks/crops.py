"""Training crops of large images at their own scale, where random crops would often be empty."""

from typing import Any

import numpy as np
from mmcv.transforms import BaseTransform
from mmengine.registry import TRANSFORMS

from rdnet_mm.data.bands import thinned
from rdnet_mm.data.formats.coco import run_lengths
from rdnet_mm.data.formats.masks import IGNORE
from rdnet_mm.data.tiles import Window


class CropAround(BaseTransform):
    """A random crop that usually holds a label, at a random place within it.

    Args:
        crop_size: (height, width). A smaller image is kept whole.
        prob: How often the crop is placed on a label. The other crops can be anywhere.
    """

    def __init__(self, crop_size: tuple[int, int], prob: float = 0.75) -> None:
        self.crop_size, self.prob = crop_size, prob

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        return self.crop(results, on_label=np.random.rand() < self.prob)

    def crop(self, results: dict[str, Any], on_label: bool) -> dict[str, Any]:
        image = results['img']
        size = np.minimum(self.crop_size, image.shape[:2])
        spare = image.shape[:2] - size
        start = np.random.randint(spare + 1)
        if on_label and (point := self._pick_label(results)) is not None:
            start = (np.array(point, int) - np.random.randint(size)).clip(0, spare)
        window = slice(start[0], start[0] + size[0]), slice(start[1], start[1] + size[1])
        self._crop_labels(results, window)
        results['img'] = image[window].copy()
        results['img_shape'] = results['img'].shape[:2]
        return results

    def _pick_label(self, results: dict[str, Any]) -> tuple[float, float] | None:
        """The (row, column) of a random label, if there is one."""
        raise NotImplementedError

    def _crop_labels(self, results: dict[str, Any], window: Window) -> None:
        raise NotImplementedError


@TRANSFORMS.register_module()
class CropAroundPixels(CropAround):
    """Crops around a pixel of a mask. Each class in the mask has the same chance."""

    def _pick_label(self, results: dict[str, Any]) -> tuple[float, float] | None:
        mask = results['gt_seg_map']
        grid = thinned(mask, 2**20)
        classes = np.bincount(grid.ravel())[:IGNORE].nonzero()[0]
        if not len(classes):
            return None
        place = np.random.choice(np.flatnonzero(grid == np.random.choice(classes)))
        row, column = divmod(place, grid.shape[1])
        return row * mask.shape[0] / grid.shape[0], column * mask.shape[1] / grid.shape[1]

    def _crop_labels(self, results: dict[str, Any], window: Window) -> None:
        for key in results['seg_fields']:
            results[key] = results[key][window].copy()


@TRANSFORMS.register_module()
class CropAroundObjects(CropAround):
    """Crops around an object. It comes before `LoadAnnotations`, which then draws small masks.

    An object is kept if at least a quarter of its box is inside the crop.
    """

    def _pick_label(self, results: dict[str, Any]) -> tuple[float, float] | None:
        boxes = [item['bbox'] for item in results['instances'] if not item['ignore_flag']]
        if not boxes:
            return None
        left, top, right, bottom = boxes[np.random.randint(len(boxes))]
        return (top + bottom) / 2, (left + right) / 2

    def _crop_labels(self, results: dict[str, Any], window: Window) -> None:
        rows, columns = window
        corner = np.array([columns.start, rows.start])
        width, height = columns.stop - columns.start, rows.stop - rows.start
        boxes = np.reshape([item['bbox'] for item in results['instances']], (-1, 2, 2)) - corner
        inside = boxes.clip(0, (width, height))
        area, visible = (np.ptp(corners, axis=1).prod(axis=1) for corners in (boxes, inside))
        kept = []
        for i in np.flatnonzero((4 * visible >= area) | (4 * visible >= width * height)):
            kept.append({**results['instances'][i], 'bbox': inside[i].ravel().tolist()})
            if 'mask' in kept[-1]:
                kept[-1]['mask'] = _crop_outline(kept[-1]['mask'], window)
        results.update(instances=kept, ori_shape=(int(height), int(width)))


def _crop_outline(outline: Any, window: Window) -> Any:
    """COCO polygons or run lengths, in the coordinates of the crop."""
    if isinstance(outline, list):
        corner = window[1].start, window[0].start
        return [(np.reshape(polygon, (-1, 2)) - corner).ravel().tolist() for polygon in outline]
    from pycocotools import mask

    if isinstance(outline['counts'], list):
        outline = mask.frPyObjects(outline, *outline['size'])
    code = run_lengths(np.ascontiguousarray(mask.decode(outline)[window]))
    return {**code, 'counts': code['counts'].decode()}  # mmdet takes bytes for a broken mask
