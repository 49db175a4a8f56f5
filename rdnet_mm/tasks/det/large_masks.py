"""The parts of `test` that would otherwise hold the masks of a large image as a (K, H, W) array."""

from collections.abc import Sequence
from typing import Any

from mmdet.datasets.transforms import LoadAnnotations
from mmdet.evaluation import DumpDetResults
from mmdet.registry import METRICS, TRANSFORMS

from rdnet_mm.data.run_lengths import are_large


@TRANSFORMS.register_module()
class LoadAnnotationsToDraw(LoadAnnotations):
    """Leaves out masks that would be large. COCO's metrics read their own from the file."""

    def _load_masks(self, results: dict[str, Any]) -> None:
        if not are_large(len(results.get('instances', ())), results['ori_shape']):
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
