"""mmdet's DetDataPreprocessor with the same results, in less CPU time."""

from collections.abc import Sequence
from copy import copy
from typing import Any

import numpy as np
from mmdet.models.data_preprocessors import DetDataPreprocessor
from mmdet.registry import MODELS
from mmdet.structures.mask import BitmapMasks
from torch import Tensor


@MODELS.register_module()
class FastDetDataPreprocessor(DetDataPreprocessor):
    """Swaps BGR and RGB without a GPU sync, and pads the masks with one copy instead of three."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        # mmengine indexes each image with a list, and waits for a GPU to receive that list.
        self._reverses_colours: bool = vars(self)['_channel_conversion']
        self._channel_conversion = False

    def forward(self, data: dict[str, Any], training: bool = False) -> dict[str, Any]:
        if self._reverses_colours:
            data = {**data, 'inputs': _reversed_colours(self.cast_data(data['inputs']))}
        return super().forward(data, training)

    def pad_gt_masks(self, batch_data_samples: Sequence[Any]) -> None:
        for sample in batch_data_samples:
            masks, size = sample.gt_instances.get('masks'), sample.batch_input_shape
            if type(masks) is not BitmapMasks or masks.height > size[0] or masks.width > size[1]:
                super().pad_gt_masks([sample])
            elif (masks.height, masks.width) != size:
                padded = copy(masks)  # the constructor would copy the pixels again
                padded.height, padded.width = size
                padded.masks = np.full((len(masks), *size), self.mask_pad_value, masks.masks.dtype)
                padded.masks[:, : masks.height, : masks.width] = masks.masks
                sample.gt_instances.masks = padded


def _reversed_colours(images: Tensor | Sequence[Tensor]) -> Any:
    if isinstance(images, Tensor):
        return images.narrow(-3, 0, 3).flip(-3)
    return [_reversed_colours(image) for image in images]
