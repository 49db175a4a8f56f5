"""Image transforms for the classifiers."""

from typing import Any

from mmcv.transforms import BaseTransform
from mmpretrain.registry import TRANSFORMS


@TRANSFORMS.register_module()
class RoundedCenterCrop(BaseTransform):
    """Crop a square where torchvision and timm do. mmcv rounds down, often a pixel off."""

    def __init__(self, crop_size: int) -> None:
        self.crop_size = crop_size

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        size = self.crop_size
        top, left = (max(round((side - size) / 2), 0) for side in results['img'].shape[:2])
        results['img'] = results['img'][top : top + size, left : left + size]
        results['img_shape'] = results['img'].shape[:2]
        return results


@TRANSFORMS.register_module()
class SwapRedAndBlue(BaseTransform):
    """Between BGR, as files are read, and RGB, as CIFAR's arrays come."""

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        return {**results, 'img': results['img'][..., ::-1].copy()}
