"""The transforms that all tasks share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from mmcv.transforms import LoadImageFromFile
from mmengine.registry import TRANSFORMS

from rdnet_mm.data.bands import Bands, as_photo, check_photo
from rdnet_mm.data.images import read_image


@TRANSFORMS.register_module()
class LoadImage(LoadImageFromFile):
    """`LoadImageFromFile` with our reader. It refuses an image that it would lose data from.

    If the sample has an array under 'pixels', that is used in place of the file.

    Args:
        bands: Give this many bands in the file's order and units, instead of an 8-bit BGR photo.
        dtype, value_range, no_data, fill: With `bands`, as in `rdnet_mm.data.bands.Bands`.
    """

    def __init__(
        self,
        bands: int | None = None,
        dtype: str | None = None,
        value_range: Sequence[float] | None = None,
        no_data: Sequence[float] = (),
        fill: Sequence[float] = (0,),
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.bands = Bands(bands, dtype, value_range, no_data, fill) if bands else None

    def read(self, path: str | Path) -> np.ndarray:
        """The file's (H, W, bands) pixels in their own dtype, once they have passed `check`."""
        ignore_exif = self.color_type.endswith('ignore_orientation')
        pixels = read_image(Path(path), ignore_exif, self.bands.count if self.bands else None)
        self.check(pixels, path)
        return pixels

    def check(self, pixels: np.ndarray, name: object) -> None:
        """Raise if `convert` would drop a band of this whole image, or flatten its contrast."""
        (self.bands.check if self.bands else check_photo)(pixels, name)

    def convert(self, pixels: np.ndarray) -> np.ndarray:
        """What the pipeline takes as 'img', from an image that passed `check` or a tile of one."""
        if self.bands:
            image = self.bands.convert(pixels)
        else:
            is_grey = self.color_type.startswith('grayscale')
            order = cv2.COLOR_RGB2GRAY if is_grey else cv2.COLOR_RGB2BGR
            image = cv2.cvtColor(as_photo(pixels), order)
        return image.astype(np.float32, copy=False) if self.to_float32 else image

    def transform(self, results: dict[str, Any]) -> dict[str, Any] | None:
        if (pixels := results.pop('pixels', None)) is None:
            if '://' in str(results['img_path']):
                return super().transform(results)
            pixels = self.read(results['img_path'])
        results['img'] = self.convert(pixels)
        results['img_shape'] = results['ori_shape'] = pixels.shape[:2]
        return results


def with_our_reader(step: Any) -> Any:
    """A built `LoadImageFromFile` as a `LoadImage`. Any other step is returned as it is.

    So is one that asks for what only mmcv does: raw pixels, remote storage, or skipping bad files.
    """
    if type(step) is not LoadImageFromFile or not str(step.color_type).startswith(('color', 'gr')):
        return step
    if step.backend_args or step.file_client_args or step.ignore_empty:
        return step
    if step.imdecode_backend == 'tifffile':  # which gives raw pixels whatever `color_type` is
        return step
    return LoadImage(to_float32=step.to_float32, color_type=step.color_type)
