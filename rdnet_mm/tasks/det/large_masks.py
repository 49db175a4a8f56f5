"""The parts of `test` that would otherwise hold the masks of a large image as a (K, H, W) array."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from mmdet.datasets.transforms import LoadAnnotations
from mmdet.evaluation import DumpDetResults
from mmdet.registry import METRICS, TRANSFORMS
from mmdet.structures.mask import BitmapMasks

from rdnet_mm.data.run_lengths import Mask, Masks, are_large


class TrueMasks(Masks):
    """Run lengths with the methods of `BitmapMasks` that pictures and the validation loss use."""

    def to_ndarray(self) -> np.ndarray:
        return self.astype(np.uint8)

    def pad(self, *args: Any, **options: Any) -> Any:
        return BitmapMasks(self.to_ndarray(), *self.size).pad(*args, **options)

    def resize(self, shape: Sequence[int]) -> Any:
        alone = (
            BitmapMasks(self[i : i + 1].astype(np.uint8), *self.size) for i in range(len(self))
        )
        return BitmapMasks([mask.resize(shape).masks[0] for mask in alone], *shape)


@TRANSFORMS.register_module()
class LoadTestAnnotations(LoadAnnotations):
    """Gives `TrueMasks` where an array would be large. No step but the packing may follow it."""

    def _load_masks(self, results: dict[str, Any]) -> None:
        shape = tuple(results['ori_shape'])
        if self.poly2mask and are_large(len(results.get('instances', ())), shape):
            pixels = (self._poly2mask(outline, *shape) for outline in self._process_masks(results))
            results['gt_masks'] = TrueMasks([Mask.of(mask.view(bool)) for mask in pixels], shape)
        else:
            super()._load_masks(results)


@METRICS.register_module()
class DumpDetections(DumpDetResults):
    """`DumpDetResults` that also takes masks that are compressed already."""

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        for sample in data_samples:
            found = dict(sample.get('pred_instances', {}))
            if isinstance(masks := found.pop('masks', None), list):
                super().process(data_batch, [{**sample, 'pred_instances': found}])
                self.results[-1]['pred_instances']['masks'] = masks
            else:
                super().process(data_batch, [sample])
