"""Run a trained model on images, exactly as `test` would."""

import io
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, groupby, islice
from math import prod
from os import PathLike, fspath
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from mmengine.config import Config
from PIL import Image

from rdnet_mm.cfg.read import name_toolbox, read_config
from rdnet_mm.data.bands import displayable
from rdnet_mm.data.files import printable
from rdnet_mm.data.images import image_size
from rdnet_mm.data.inputs import find_inputs, pixels_of
from rdnet_mm.data.labels import Labels
from rdnet_mm.data.parallel import parallel_map
from rdnet_mm.data.videos import is_video, read_frames
from rdnet_mm.drawing.pictures import overlay
from rdnet_mm.engine.build import trained_model
from rdnet_mm.engine.network import Network, Prepared, Scale
from rdnet_mm.errors import UserError
from rdnet_mm.tasks import task_of

logger = logging.getLogger('rdnet_mm')
R = TypeVar('R')

#: Images with more pixels than this are in memory one at a time.
LARGE_IMAGE = 2**25


@dataclass(eq=False)
class Prediction:
    """What a model found in one image or frame. If `error` is set, it has no pixels or labels.

    Attributes:
        path: The image's or the video's file. None for an array or a PIL image.
        pixels: (H, W, bands), as they were read. `labels` is at this size.
        classes: The names of the classes that `labels` numbers.
        frame, time: A frame's number in its video, from 0, and its time in seconds.
    """

    path: Path | None
    pixels: np.ndarray = field(default_factory=lambda: np.empty(0), repr=False)
    labels: Labels = field(default_factory=Labels)
    error: str | None = None
    classes: Sequence[str] = field(default=(), repr=False)
    frame: int | None = None
    time: float | None = None

    @cached_property
    def image(self) -> np.ndarray:
        """The image as (H, W, 3) RGB uint8, whatever its bands and its depth."""
        return self.pixels if self.error else displayable(self.pixels)

    def draw(self, min_score: float = 0.3) -> Image.Image:
        """The image with the labels and a legend, without instances below `min_score`."""
        return self._draw(min_score, None)

    def _draw(self, min_score: float, longest: int | None) -> Image.Image:
        if self.error:
            raise UserError(self.error)
        labels, is_frame = self.labels.confident(min_score), self.frame is not None
        return overlay(self.pixels, labels, self.classes, longest, keep_shape=is_frame)

    def _repr_png_(self) -> bytes | None:
        """What a notebook shows."""
        if self.error:
            return None
        file = io.BytesIO()
        self._draw(0.3, 1280 if max(self.pixels.shape[:2]) > 1280 else None).save(file, 'PNG')
        return file.getvalue()


class Predictor:
    """Call it with inputs, and iterate over a `Prediction` for each image and each frame.

    An input is a file, a folder, a glob, an (H, W, bands) array in RGB order, a PIL image, or any
    iterable of those.

    Args:
        config: A path, a shipped name, or a loaded config.
        batch_size: The largest batch. Only consecutive images of the same shape are batched,
            since padding would change what RDNet predicts.
        top: How many classes a classifier gives.
        scale: 'fit' resizes each image to the training size. 'native' resizes it by the factor
            that the training images were, and tiles it. A number is that factor. By default, images
            are treated as the config's test set is.
        probabilities: Have a segmentor give each pixel's probability of each class.

    Attributes:
        classes: The class names, from the checkpoint.
    """

    def __init__(
        self,
        config: str | Path | Config,
        checkpoint: str | Path,
        batch_size: int | None = None,
        top: int = 5,
        scale: Scale = None,
        probabilities: bool = False,
    ) -> None:
        cfg = config if isinstance(config, Config) else read_config(str(config))
        name_toolbox(cfg)
        task_of(cfg)  # refuses an unknown toolbox before its model is built
        self.model = trained_model(cfg, str(checkpoint))
        self._use(Network(cfg, self.model, scale, top, probabilities), batch_size)

    @classmethod
    def over(cls, network: Network, batch_size: int | None = None) -> 'Predictor':
        """A predictor that runs a `network` that is already built. It has no attribute `model`."""
        predictor = cls.__new__(cls)
        predictor._use(network, batch_size)
        return predictor

    def _use(self, network: Network, batch_size: int | None) -> None:
        self.network, self.cfg, self.task = network, network.cfg, network.task
        self.classes: list[str] = network.dataset_meta['classes']
        self.batch_size = batch_size or network.batch_size
        self._has_warned = False

    def __call__(self, *inputs: Any) -> Iterator[Prediction]:
        # No variable here may hold a result, or two large images would be in memory at once.
        runs = groupby(self._sources(inputs), _is_large)
        return chain.from_iterable(self._predict_run(*run) for run in runs)

    def _predict_run(self, is_large: bool, sources: Iterator[Prediction]) -> Iterator[Prediction]:
        if is_large:
            batches: Iterator[Any] = ([self._load(source)] for source in sources)
        else:
            batches = self._batches(parallel_map(self._load, sources, self.batch_size + 1))
        return chain.from_iterable(map(self._predict, batches))

    def _sources(self, inputs: Iterable[Any]) -> Iterator[Prediction]:
        """A `Prediction` with no labels for each image. Image files are not read yet."""
        for given in inputs:
            if isinstance(given, str | PathLike):
                for path in find_inputs([fspath(given)]):
                    yield from self._frames(path) if is_video(path) else [Prediction(path)]
            elif _holds_inputs(given):
                yield from self._sources(given)
            else:
                yield self._from_memory(given)

    def _from_memory(self, given: Any) -> Prediction:
        reader = self.network.reader
        bands, ignore_exif = reader.bands, reader.color_type.endswith('ignore_orientation')
        pixels = pixels_of(given, bands.count if bands else None, ignore_exif)
        reader.check(pixels, 'The PIL image' if isinstance(given, Image.Image) else 'The array')
        source = Prediction(None, pixels)
        # Small images are taken ahead of time, and a camera may fill one array with every frame.
        return source if _is_large(source) else replace(source, pixels=pixels.copy())

    def _frames(self, path: Path) -> Iterator[Prediction]:
        try:
            for number, (time, pixels) in enumerate(read_frames(path)):
                self.network.reader.check(pixels, path)
                yield Prediction(path, pixels, frame=number, time=time)
        except UserError as error:
            yield Prediction(path, error=str(error))

    def _load(self, source: Prediction) -> tuple[Prediction, Prepared | None]:
        try:
            if source.path and not (source.pixels.size or source.error):
                source = replace(source, pixels=self.network.reader.read(source.path))
        except (UserError, OSError) as error:
            source = replace(source, error=str(error))
        name = str(source.path or 'an image')
        return source, None if source.error else self.network.prepare(source.pixels, name)

    def _batches(self, loaded: Iterable[Any]) -> Iterator[list[Any]]:
        runs = groupby(loaded, lambda pair: pair[1] and pair[1].kind)
        return (batch for _, run in runs for batch in _in_batches(run, self.batch_size))

    def _predict(self, batch: list[tuple[Prediction, Any]]) -> list[Prediction]:
        results, prepared = zip(*batch, strict=True)
        if results[0].error:
            return list(results)
        self._warn_if_shrunk(results[0], prepared[0].fitted)
        found = zip(results, self.network.predict(prepared), strict=True)
        return [replace(result, labels=labels, classes=self.classes) for result, labels in found]

    def _warn_if_shrunk(self, result: Prediction, factor: float) -> None:
        if factor < 0.5 and not self._has_warned:
            self._has_warned, (height, width) = True, result.pixels.shape[:2]
            logger.warning(
                f'{printable(str(result.path or "An image"))} is {width}×{height}, and was shrunk '
                f'to {factor:.0%} of that to fit the model, so small objects may be lost. Other '
                'large images are shrunk too. If objects have the same size in pixels as in the '
                "training images, tile it with `--scale native`, or `scale='native'` in Python."
            )


def _in_batches(items: Iterator[R], size: int) -> Iterator[list[R]]:
    while batch := list(islice(items, size)):
        yield batch


def _holds_inputs(given: Any) -> bool:
    if isinstance(given, np.ndarray):
        return given.ndim == 4
    return isinstance(given, Iterable) and not (hasattr(given, 'shape') or isinstance(given, bytes))


def _is_large(source: Prediction) -> bool:
    if source.pixels.size or source.error or not source.path:
        return prod(source.pixels.shape[:2]) > LARGE_IMAGE
    try:
        return prod(image_size(source.path)) > LARGE_IMAGE
    except (UserError, OSError):  # reading it will report this
        return False


def map_ahead(function: Callable[[Prediction], R], results: Iterable[Prediction]) -> Iterator[R]:
    """Like `map`, but on threads while the next images are predicted, unless they are large."""
    for is_large, run in groupby(results, _is_large):
        apply: Any = map if is_large else partial(parallel_map, prefetch=2)
        yield from apply(function, run)
