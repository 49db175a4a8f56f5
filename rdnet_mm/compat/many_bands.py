"""mmengine normalises only 1 or 3 bands, and OpenCV resizes at most 128 (512 before version 5)."""

from functools import wraps
from typing import Any

import mmcv
import numpy as np
import torch
from mmcv.image import geometric
from mmengine.model import ImgDataPreprocessor

_MOST_BANDS = 128


def patch() -> None:
    construct, resize = ImgDataPreprocessor.__init__, geometric.imresize

    @wraps(construct)
    def construct_any(self: Any, mean: Any = None, std: Any = None, *args: Any, **kw: Any) -> None:
        if mean is None or std is None or len(mean) in (1, 3):
            return construct(self, mean, std, *args, **kw)
        construct(self, mean[:1], std[:1], *args, **kw)
        self.mean, self.std = (torch.tensor(values).view(-1, 1, 1) for values in (mean, std))

    @wraps(resize)
    def resize_any(img: Any, size: Any, return_scale: bool = False, *args: Any, **kw: Any) -> Any:
        if img.ndim < 3 or img.shape[2] <= _MOST_BANDS:
            return resize(img, size, return_scale, *args, **kw)
        groups = np.split(img, range(_MOST_BANDS, img.shape[2], _MOST_BANDS), axis=2)
        parts = [resize(group, size, True, *args, **kw) for group in groups]
        resized = np.dstack([part[0] for part in parts])
        return (resized, *parts[0][1:]) if return_scale else resized

    ImgDataPreprocessor.__init__ = construct_any
    mmcv.imresize = mmcv.image.imresize = geometric.imresize = resize_any
