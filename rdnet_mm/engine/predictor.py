"""Run a trained model on images, exactly as `test` would."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import groupby, islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from mmengine.config import Config
from mmengine.dataset import Compose, pseudo_collate
from mmengine.device import get_device
from mmengine.registry import DefaultScope

from rdnet_mm.cfg.read import name_toolbox, read_config
from rdnet_mm.cfg.walk import datasets, type_name
from rdnet_mm.data.inputs import find_images
from rdnet_mm.drawing.pictures import Labels
from rdnet_mm.engine.build import trained_model
from rdnet_mm.engine.error_messages import LoadNaming
from rdnet_mm.errors import UserError
from rdnet_mm.experiments.profile import usual_shape
from rdnet_mm.tasks.results import prediction

T = TypeVar('T')
R = TypeVar('R')


@dataclass
class Prediction:
    """`labels` is at the size of `image`, which is RGB. If `error` is set, both are empty."""

    path: Path
    image: np.ndarray = field(default_factory=lambda: np.empty(0), repr=False)
    labels: Labels = field(default_factory=Labels)
    error: str | None = None


class Predictor:
    """Call it with files, folders or globs, and iterate over a `Prediction` for each image.

    Args:
        config: A path, a shipped name, or a loaded config.
        batch_size: The most images at once. Only neighbours of one shape are ever batched, since
            padding would change what RDNet predicts.
        top: How many classes a classifier gives.

    Attributes:
        classes: The class names, from the checkpoint.
    """

    def __init__(
        self,
        config: str | Path | Config,
        checkpoint: str | Path,
        batch_size: int | None = None,
        top: int = 5,
    ) -> None:
        self.cfg = cfg = config if isinstance(config, Config) else read_config(str(config))
        name_toolbox(cfg)
        self.is_classifier = cfg.default_scope == 'mmpretrain'
        with DefaultScope.overwrite_default_scope(cfg.default_scope):
            read, *steps = test_steps(cfg)
            self._read, self._prepare = LoadNaming(Compose([read]).transforms[0]), Compose(steps)
        self.model = trained_model(cfg, str(checkpoint))
        self.classes: list[str] = self.model.dataset_meta['classes']
        dense_batch = 1 if get_device() == 'cpu' else 4
        self.batch_size = batch_size or (16 if self.is_classifier else dense_batch)
        self.top = top

    def __call__(self, *inputs: str | Path) -> Iterator[Prediction]:
        loaded = ahead(self._load, find_images(inputs), self.batch_size + 1)
        for shape, run in groupby(loaded, self._shape):
            while batch := list(islice(run, self.batch_size)):
                results = [result for result, _ in batch]
                if shape is not None:
                    with torch.no_grad():
                        samples = self.model.test_step(pseudo_collate([item for _, item in batch]))
                    for result, sample in zip(results, samples, strict=True):
                        result.labels = prediction(sample, min_score=0, top=self.top)
                yield from results

    def _load(self, path: Path) -> tuple[Prediction, Any]:
        try:
            results = self._read({'img_path': str(path), 'img_id': 0})
        except UserError as error:
            return Prediction(path, error=str(error)), None
        image = np.ascontiguousarray(results['img'][..., 2::-1], dtype=np.uint8)
        return Prediction(path, image), self._prepare(results)

    def _shape(self, loaded: tuple[Prediction, Any]) -> Any:
        result, item = loaded
        return item and (item['inputs'].shape, self.is_classifier or result.image.shape)


def test_steps(cfg: Config, upright: bool = True) -> list[Any]:
    """The test pipeline for a file with no labels. Its first step reads the file.

    Args:
        upright: Turn a classifier's photos by their EXIF, which ImageNet's protocol does not.
    """
    if not cfg.get('test_dataloader'):
        raise UserError('The config has no `test_dataloader` to say how images are prepared.')
    pipeline = datasets(cfg.test_dataloader)[0]['pipeline']
    steps = [step for step in pipeline if not type_name(step).startswith('Load')]
    read = next((step for step in pipeline if type_name(step).startswith('LoadImage')), None)
    if read is None:  # the data set holds RGB arrays, as CIFAR does
        sized = any('scale' in step for step in steps)
        resize = [] if sized else [{'type': 'Resize', 'scale': usual_shape(cfg)[::-1]}]
        return [{'type': 'LoadImageFromFile'}, {'type': 'SwapRedAndBlue'}, *resize, *steps]
    ignores_exif = read.get('color_type') == 'color_ignore_orientation'
    if upright and ignores_exif and cfg.default_scope == 'mmpretrain':
        read = {**read, 'color_type': 'color'}
    return [read, *steps]


def ahead(function: Callable[[T], R], items: Iterable[T], count: int) -> Iterator[R]:
    """`map` on threads, never more than `count` results ahead of the reader."""
    pending: deque[Future[R]] = deque()
    with ThreadPoolExecutor(min(count, 8)) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
