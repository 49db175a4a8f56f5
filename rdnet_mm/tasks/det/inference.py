"""Run a detector tile by tile, and keep the masks of large images as run lengths."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from mmengine.config import Config
from mmengine.dataset import pseudo_collate
from mmengine.model import BaseTTAModel, is_model_wrapper
from mmengine.structures import InstanceData

from rdnet_mm.compat.mask_pasting import large_masks_as_run_lengths
from rdnet_mm.data.labels import Labels
from rdnet_mm.data.run_lengths import Masks
from rdnet_mm.data.tile_merging import merge_detections, require_overlap
from rdnet_mm.data.tiles import Tiles, chunks
from rdnet_mm.tasks.inference import Inference, TiledImage, test_settings

#: The pixels of the tiles that a GPU takes at once. A CPU gains nothing from a batch.
GPU_PIXELS = 4 * 800 * 800
#: The metrics that take masks in COCO's compressed form.
COCO_READERS = {'CocoMetric', 'CocoFileMetric', 'DumpDetections'}


class DetInference(Inference):
    def tiles(self, cfg: Config) -> Tiles | None:
        settings = test_settings(cfg).get('tiles')
        return require_overlap(Tiles.read(settings)) if settings else None

    def step(self, model: Any, batch: Any, mode: str, tiles: Tiles | None) -> Sequence[Any]:
        inner = model.module if is_model_wrapper(model) else model
        detector = inner.module if isinstance(inner, BaseTTAModel) else inner
        if tiles is None:
            with large_masks_as_run_lengths(detector):
                return super().step(model, batch, mode, tiles)
        if inner is detector:
            return self._tiled_step(detector, tiles, batch['inputs'], batch['data_samples'])
        variants = zip(batch['inputs'], batch['data_samples'], strict=True)
        found = [self._tiled_step(detector, tiles, *variant) for variant in variants]
        inner.tta_cfg.max_per_img = None  # the detector has applied its limit to each tile
        return inner.merge_preds(list(zip(*found, strict=True)))

    def _tiled_step(self, model: Any, tiles: Tiles, images: Any, samples: Any) -> list[Any]:
        from mmdet.models.utils import samplelist_boxtype2tensor

        samplelist_boxtype2tensor(samples)  # as the data preprocessor does
        results = []
        for pixels, sample in zip(images, samples, strict=True):
            labels = self.predict_tiles(model, TiledImage.of(pixels, sample, tiles), False)
            result = sample.new()
            result.set_metainfo({'tiled': True})
            result.pred_instances = instances_of(labels)
            results.append(result)
        return results

    def for_metrics(self, sample: Any, metrics: Sequence[Any]) -> Any:
        masks = sample.get('pred_instances', {}).get('masks')
        if not isinstance(masks, Masks):
            return sample
        compressed = all(type(metric).__name__ in COCO_READERS for metric in metrics)
        readable = masks.coco() if compressed else torch.from_numpy(masks.astype(bool))
        sample = sample.new()
        sample.pred_instances = sample.pred_instances.new()
        sample.pred_instances.masks = readable
        return sample

    def predict_tiles(self, model: Any, image: TiledImage, probabilities: bool) -> Labels:
        with large_masks_as_run_lengths(model):
            return merge_detections(image.tiles, image.shape, list(_detect(model, image)))


def labels_of(sample: Any) -> Labels:
    found = sample.pred_instances.cpu().numpy()
    return Labels(None, found.labels, found.bboxes, found.get('masks'), found.scores)


def instances_of(labels: Any) -> InstanceData:
    fields = {'bboxes': labels.boxes, 'scores': labels.scores, 'labels': labels.classes}
    found = InstanceData(**fields).to_tensor()
    if (masks := labels.run_lengths) is not None:
        found.masks = masks if masks.are_large() else torch.from_numpy(labels.masks)
    return found


def _detect(model: Any, image: TiledImage) -> Iterator[Labels]:
    """Each tile's detections, in its own coordinates."""
    windows = image.tiles.windows(image.shape)
    size = image.prepare(windows[0])['inputs'][0].numel()
    limit = 0 if model.data_preprocessor.device.type == 'cpu' else GPU_PIXELS
    for part in chunks(len(windows), size, limit):
        batch = pseudo_collate(list(map(image.prepare, windows[part])))
        yield from map(labels_of, model.test_step(batch))
