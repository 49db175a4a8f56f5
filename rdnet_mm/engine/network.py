"""What a `Predictor` runs: the pixels of images go in, and their labels come out."""

import logging
from collections.abc import Hashable, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from math import inf
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.dataset import Compose, pseudo_collate
from mmengine.device import get_device
from mmengine.registry import DATASETS

from rdnet_mm.cfg.walk import datasets, split_datasets, type_name
from rdnet_mm.data.labels import Labels
from rdnet_mm.data.tiles import Shape, Tiles, Window, Zoom, chunks, zoomed
from rdnet_mm.engine.build import scope_of
from rdnet_mm.engine.error_messages import building
from rdnet_mm.engine.evaluation.readers import reader_of
from rdnet_mm.errors import UserError
from rdnet_mm.tasks import task_of
from rdnet_mm.tasks.base import Task
from rdnet_mm.tasks.image_shapes import median_shape
from rdnet_mm.tasks.inference import TiledImage

logger = logging.getLogger('rdnet_mm')

#: The most values that are turned into floats at once, before an image is resized.
CONVERT_LIMIT = 2**27
#: 'fit', 'native', or the factor by which to resize. None follows the config.
Scale = str | float | None


@dataclass(frozen=True)
class Prepared:
    """One image, ready for a network.

    Attributes:
        kind: What the images of a batch must have in common.
        fitted: The factor by which the image was resized to fit the network, if it was.
    """

    inputs: Any
    kind: Hashable
    fitted: float = 1.0


class Network:
    """A trained model, or an exported graph, behind its test pipeline.

    The options are `Predictor`'s.

    Attributes:
        dataset_meta: 'classes', and 'category_ids' if they are known.
        batch_size: The default for the largest batch.
    """

    def __init__(
        self,
        cfg: Config,
        model: Any,
        scale: Scale = None,
        top: int = 5,
        probabilities: bool = False,
    ) -> None:
        self.cfg, self.model, self.top, self.probabilities = cfg, model, top, probabilities
        self.task, self.dataset_meta = task_of(cfg), model.dataset_meta
        self.batch_size = self.task.predict_batch[get_device() != 'cpu']
        self.tiles = self.task.inference.tiles(cfg)
        read, *steps = test_steps(cfg)
        self.reader = reader_of(built_steps(cfg, [read])[0])
        check_scale(scale, self.task)
        #: If set, the pipeline is given these tiles one by one, and never the whole image.
        self._source_tiles: Tiles | None = None
        if scale == 'fit':
            steps = steps if any(map(_is_resize, steps)) else [self._fitting_step(), *steps]
        elif scale is not None:
            steps, self._source_tiles = self._at_fixed_scale(steps, scale)
        elif len(steps) == 1 and self.task.inference.tiles_match_test(model):
            self._source_tiles = self.tiles
        self._steps = built_steps(cfg, steps)

    def prepare(self, pixels: np.ndarray, name: str) -> Prepared:
        """From (H, W, bands) pixels that the reader has checked. It is called on threads."""
        shape = pixels.shape[0], pixels.shape[1]
        if self._source_tiles:

            def tile(window: Window) -> Any:
                return self._run_pipeline(pixels[window], name)

            return Prepared(TiledImage(shape, self._source_tiles, tile), 'tiled')
        item = self._run_pipeline(pixels, name)
        if not self.task.dense:
            return Prepared(item, item['inputs'].shape)
        fitted = min(item['data_samples'].get('scale_factor', (1,)))
        return Prepared(item, (item['inputs'].shape, shape), fitted)

    @torch.no_grad()
    def predict(self, batch: Sequence[Prepared]) -> list[Labels]:
        """The labels of images of one `kind`, at their original size."""
        inference, items = self.task.inference, [prepared.inputs for prepared in batch]
        if self._source_tiles:
            return [inference.predict_tiles(self.model, i, self.probabilities) for i in items]
        data = pseudo_collate(items)
        return inference.predict(self.model, data, self.probabilities) or [
            self.task.prediction(sample, 0, self.top)
            for sample in inference.step(self.model, data, 'test', self.tiles)
        ]

    def _run_pipeline(self, pixels: np.ndarray, name: str) -> Any:
        results, steps = {'img_path': name, **_description(pixels.shape[:2])}, self._steps
        if pixels.size > CONVERT_LIMIT and pixels.dtype != np.uint8 and _is_bilinear(steps[0]):
            results, steps = self._resized_in_strips(pixels, results), steps[1:]
        else:
            results['img'] = self.reader.convert(pixels)
        return Compose(steps)(results)

    def _resized_in_strips(self, pixels: np.ndarray, results: dict[str, Any]) -> dict[str, Any]:
        """The first step's results, without the whole image in float32."""
        import cv2

        results = self._steps[0]({**results, 'img': np.zeros(pixels.shape[:2], np.uint8)})
        height, width = results['img'].shape
        strips = (self.reader.convert(pixels[rows]) for rows in chunks(*pixels.shape[:2]))
        narrow = np.concatenate([cv2.resize(strip, (width, len(strip))) for strip in strips])
        return {**results, 'img': cv2.resize(narrow, (width, height))}

    def _fitting_step(self) -> dict[str, Any]:
        """For a config that does not resize."""
        if not (shape := training_shape(self.cfg)):
            shape = self.tiles.crop_size if self.tiles else self.task.input_shape(self.cfg)
            logger.warning(f'{_NO_IMAGES} so each image is fitted to {shape[1]}×{shape[0]}.')
        return {'type': 'Resize', 'scale': shape[::-1], 'keep_ratio': True}

    def _at_fixed_scale(self, steps: list[Any], scale: str | float) -> tuple[list[Any], Tiles]:
        """The steps for one tile, and the tiles in the image's own pixels."""
        resizes = list(filter(_is_resize, steps))
        built, tiles = built_steps(self.cfg, resizes), self.tiles
        zoom = _zoom(built, (480, 640))
        depends_on_size = not np.allclose(zoom, _zoom(built, (960, 1280)), rtol=0.05)
        shape = training_shape(self.cfg) if depends_on_size or not tiles else None
        if shape:
            zoom = _zoom(built, shape)
        elif depends_on_size:
            zoom = 1.0, 1.0
            if scale == 'native':
                logger.warning(
                    f'{_NO_IMAGES} so images are tiled as they are. If training resized them, '
                    'give that factor as the scale, as in `--scale 1.5`.'
                )
        seen = zoomed(shape, zoom) if shape else self.task.input_shape(self.cfg)
        zoom = zoom if isinstance(scale, str) else (scale, scale)
        others = [step for step in steps if not _is_resize(step)]
        if zoom != (1, 1):
            method = {k: v for step in resizes for k, v in step.items() if k in _RESIZE_METHOD}
            others.insert(0, {'type': 'Resize', 'scale_factor': zoom[::-1], **method})
        return others, (tiles or Tiles.overlapping(seen)).before_zoom(zoom)


_NO_IMAGES = "The size of the model's training images is not known,"
_RESIZE_METHOD = 'interpolation', 'backend'


def check_scale(scale: Scale, task: Task) -> None:
    is_factor = isinstance(scale, int | float) and 0 < scale < inf
    if not is_factor and scale not in (None, 'fit', 'native'):
        raise UserError(f"The scale is {scale!r}. Give 'fit', 'native' or a positive factor.")
    if not task.dense and scale not in (None, 'fit'):
        raise UserError(f'The scale {scale!r} tiles an image, but a classifier needs all of it.')


def _is_resize(step: Any) -> bool:
    return 'Resize' in type_name(step)


def _is_bilinear(step: Any) -> bool:
    return type(step).__name__ == 'Resize' and step.interpolation == 'bilinear'


def _description(shape: Sequence[int]) -> dict[str, Any]:
    """What a data set and its loading step would say of an image."""
    return {'img_id': 0, 'img_shape': shape, 'ori_shape': shape, 'scale_factor': (1.0, 1.0)}


def _zoom(resizes: list[Any], shape: Shape) -> Zoom:
    """The factors by which the built steps resize an image of this shape."""
    resized = Compose(resizes)({'img': np.zeros(shape, np.uint8), **_description(shape)})['img']
    return resized.shape[0] / shape[0], resized.shape[1] / shape[1]


def training_shape(cfg: Config) -> Shape | None:
    """The shape of a training image of the median size. None if the images are not here."""
    if shape := cfg.get('training_shape'):  # a model file recorded it
        return shape[0], shape[1]
    built = []
    for settings in split_datasets(cfg, 'train'):
        with suppress(Exception), scope_of(cfg):  # each reports missing files in its own way
            built.append(DATASETS.build({**deepcopy(settings), 'pipeline': []}))
    return median_shape(built)


def built_steps(cfg: Config, steps: Sequence[Any]) -> list[Any]:
    with scope_of(cfg), building('test pipeline'):
        return Compose(steps).transforms


def test_steps(cfg: Config, upright: bool = True) -> list[Any]:
    """The test pipeline for a file with no labels. Its first step reads the file.

    Args:
        upright: Apply EXIF rotation to a classifier's photos. ImageNet's protocol does not.
    """
    if not cfg.get('test_dataloader'):
        raise UserError('The config has no `test_dataloader` to say how images are prepared.')
    pipeline = datasets(cfg.test_dataloader)[0]['pipeline']
    steps = [step for step in pipeline if not type_name(step).startswith('Load')]
    read = next((step for step in pipeline if type_name(step).startswith('LoadImage')), None)
    first = type_name(pipeline[0])
    if read is None and first.startswith('Load') and 'Annotations' not in first:
        read = pipeline[0]  # a reader with another name, which may be the user's own
    if read is None:  # the data set holds RGB arrays, as CIFAR does
        sized = any('scale' in step for step in steps)
        resize = [] if sized else [{'type': 'Resize', 'scale': task_of(cfg).paper_shape(cfg)[::-1]}]
        return [{'type': 'LoadImageFromFile'}, {'type': 'SwapRedAndBlue'}, *resize, *steps]
    ignores_exif = read.get('color_type') == 'color_ignore_orientation'
    if upright and ignores_exif and not task_of(cfg).dense:
        read = {**read, 'color_type': 'color'}
    return [read, *steps]
