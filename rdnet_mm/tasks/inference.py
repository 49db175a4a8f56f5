"""How a task runs its model, on whole images or on tiles, in validation, `test` and `predict`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mmengine.config import Config
from torch import Tensor

from rdnet_mm.data.labels import Labels
from rdnet_mm.data.tiles import Shape, Tiles, Window


@dataclass(frozen=True)
class TiledImage:
    """An image that is prepared for the model one tile at a time.

    Attributes:
        shape: The image's original shape. The tiles and the results are in its pixels.
        cut: A tile's (bands, h, w) pixels, ready for the data preprocessor. They may be resized.
        sample: The image's data sample.
    """

    shape: Shape
    tiles: Tiles
    cut: Callable[[Window], Tensor]
    sample: Any


def test_settings(cfg: Config) -> Any:
    """The model's `test_cfg`. Under `--tta`, the model is inside another."""
    model = cfg.get('model') or {}
    return (model.get('module') or model).get('test_cfg') or {}


class Inference:
    """Runs the model as its toolbox does. A dense task overrides this, to tile and save memory."""

    def tiles(self, cfg: Config) -> Tiles | None:
        """The tiles that the config asks for, in the pixels of the model's input."""
        return None

    def step(self, model: Any, batch: Any, mode: str, tiles: Tiles | None) -> Sequence[Any]:
        """The batch's data samples with their predictions. `mode` is 'val' or 'test'."""
        return getattr(model, f'{mode}_step')(batch)

    def for_metrics(self, sample: Any, metrics: Sequence[Any]) -> Any:
        """A sample from `step`, in a form that all of `metrics` can read."""
        return sample

    def predict(self, model: Any, batch: Any, probabilities: bool) -> list[Labels] | None:
        """What `step` predicts, if the task has a cheaper way to give only the labels."""
        return None

    def predict_tiles(self, model: Any, image: TiledImage, probabilities: bool) -> Labels:
        raise NotImplementedError
