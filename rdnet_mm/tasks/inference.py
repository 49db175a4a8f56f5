"""How a task runs its model, on whole images or on tiles, in validation, `test` and `predict`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mmengine.config import Config
from torch import Tensor

from rdnet_mm.data.labels import Labels
from rdnet_mm.data.tiles import Shape, Tiles, Window, shape_of, zoomed


@dataclass(frozen=True)
class TiledImage:
    """An image that is prepared for the model one tile at a time.

    Attributes:
        shape: The image's original shape. The tiles and the results are in its pixels.
        prepare: A tile's 'inputs' and 'data_samples', as a test pipeline gives them for an image.
    """

    shape: Shape
    tiles: Tiles
    prepare: Callable[[Window], dict[str, Any]]

    @classmethod
    def of(cls, inputs: Tensor, sample: Any, tiles: Tiles) -> 'TiledImage':
        """From an image that the test pipeline has already prepared, and perhaps resized."""
        zoom = zoom_y, zoom_x = tuple(sample.get('scale_factor', (1.0, 1.0)))[::-1]

        def prepare(window: Window) -> dict[str, Any]:
            height, width = shape_of(window)
            size = zoomed((height, width), zoom)
            top, left = int(window[0].start * zoom_y), int(window[1].start * zoom_x)
            tile = inputs[:, top : top + size[0], left : left + size[1]]
            geometry = {
                'ori_shape': (height, width),
                'img_shape': tuple(tile.shape[1:]),
                'scale_factor': (size[1] / width, size[0] / height),
            }
            return {
                'inputs': tile,
                'data_samples': type(sample)(metainfo=sample.metainfo | geometry),
            }

        return cls(tuple(sample.ori_shape[:2]), tiles.before_zoom(zoom), prepare)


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

    def tiles_match_test(self, model: Any) -> bool:
        """Whether `predict_tiles` gives what `step` does with the same tiles."""
        return True

    def predict_tiles(self, model: Any, image: TiledImage, probabilities: bool) -> Labels:
        raise NotImplementedError
