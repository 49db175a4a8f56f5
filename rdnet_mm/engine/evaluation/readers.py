"""Read an image's pixels as a pipeline's first step does, whatever kind of step that is."""

from pathlib import Path
from typing import Any

import numpy as np

from rdnet_mm.engine.error_messages import LoadNaming
from rdnet_mm.tasks.transforms import LoadImage, with_our_reader


class OtherReader:
    """Gives any other loading step the methods of `LoadImage`. Three channels are taken for BGR."""

    bands = None
    color_type = 'color'

    def __init__(self, step: Any) -> None:
        self.step = LoadNaming(step)

    def read(self, path: str | Path) -> np.ndarray:
        return _swapped(np.atleast_3d(self.step({'img_path': str(path)})['img']))

    def check(self, pixels: np.ndarray, name: object) -> None:
        """We do not know what such a step accepts."""

    def convert(self, pixels: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(pixels[..., 0] if pixels.shape[2] == 1 else _swapped(pixels))


def _swapped(pixels: np.ndarray) -> np.ndarray:
    return pixels[..., ::-1] if pixels.shape[2] == 3 else pixels


Reader = LoadImage | OtherReader


def reader_of(step: Any, path: str = '') -> Reader:
    """The reader for a built loading step. If `path` is remote, mmcv has to fetch it."""
    step = with_our_reader(step)
    return step if type(step) is LoadImage and '://' not in path else OtherReader(step)
