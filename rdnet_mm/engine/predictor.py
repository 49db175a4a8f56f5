"""Run a trained model on images, exactly as `test` would."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.dataset import Compose, pseudo_collate
from mmengine.device import get_device
from mmengine.registry import DefaultScope

from rdnet_mm.cfg.read import name_toolbox, read_config
from rdnet_mm.cfg.walk import datasets, type_name
from rdnet_mm.data.inputs import find_images
from rdnet_mm.data.parallel import parallel_map
from rdnet_mm.drawing.pictures import Labels
from rdnet_mm.engine.build import trained_model
from rdnet_mm.engine.error_messages import LoadNaming
from rdnet_mm.errors import UserError
from rdnet_mm.tasks import task_of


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
        batch_size: The largest batch. Only consecutive images of the same shape are batched,
            since padding would change what RDNet predicts.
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
        self.task = task_of(cfg)
        with DefaultScope.overwrite_default_scope(cfg.default_scope):
            self._read, self._prepare = split_pipeline(test_steps(cfg))
        self.model = trained_model(cfg, str(checkpoint))
        self.classes: list[str] = self.model.dataset_meta['classes']
        cpu_batch, gpu_batch = self.task.predict_batch
        self.batch_size = batch_size or (cpu_batch if get_device() == 'cpu' else gpu_batch)
        self.top = top

    def __call__(self, *inputs: str | Path) -> Iterator[Prediction]:
        loaded = parallel_map(self._load, find_images(inputs), self.batch_size + 1)
        for shape, run in groupby(loaded, self._shape):
            while batch := list(islice(run, self.batch_size)):
                results = [result for result, _ in batch]
                if shape is not None:
                    with torch.no_grad():
                        samples = self.task.inference.step(
                            self.model,
                            pseudo_collate([item for _, item in batch]),
                            'test',
                            self.task.inference.tiles(self.cfg),
                        )
                    for result, sample in zip(results, samples, strict=True):
                        result.labels = self.task.prediction(sample, 0, self.top)
                yield from results

    def _load(self, path: Path) -> tuple[Prediction, Any]:
        try:
            results = self._read({'img_path': str(path), 'img_id': 0})
        except UserError as error:
            return Prediction(path, error=str(error)), None
        image = np.ascontiguousarray(results['img'][..., 2::-1], dtype=np.uint8)
        return Prediction(path, image), self._prepare(results)

    def _shape(self, loaded: tuple[Prediction, Any]) -> Any:
        """What the images of a batch must have in common. None for an unreadable file."""
        result, item = loaded
        return item and (item['inputs'].shape, self.task.dense and result.image.shape)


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
    if read is None:  # the data set holds RGB arrays, as CIFAR does
        sized = any('scale' in step for step in steps)
        resize = [] if sized else [{'type': 'Resize', 'scale': task_of(cfg).paper_shape(cfg)[::-1]}]
        return [{'type': 'LoadImageFromFile'}, {'type': 'SwapRedAndBlue'}, *resize, *steps]
    ignores_exif = read.get('color_type') == 'color_ignore_orientation'
    if upright and ignores_exif and not task_of(cfg).dense:
        read = {**read, 'color_type': 'color'}
    return [read, *steps]


def split_pipeline(steps: list[Any]) -> tuple[LoadNaming, Compose]:
    """Build the step that reads an image file, and the rest of the pipeline."""
    return LoadNaming(Compose(steps[:1]).transforms[0]), Compose(steps[1:])
