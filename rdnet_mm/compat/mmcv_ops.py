"""mmdet and mmseg do not import without `mmcv._ext`, which mmcv-lite lacks.

The stand-in does NMS and RoIAlign with torchvision. Its signatures are the compiled module's.
"""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NoReturn

import torch
import torchvision
from torch import Tensor

from rdnet_mm.errors import UserError
from rdnet_mm.ops.dispatch import widen

NAME = 'mmcv._ext'


def mend() -> None:
    if find_spec(NAME) is None:
        sys.modules[NAME] = _StandIn(NAME)


def is_compiled() -> bool:
    """Whether the real compiled ops are installed."""
    return not isinstance(sys.modules.get(NAME), _StandIn)


def _unavailable(op: str) -> NoReturn:
    raise UserError(
        f"This model needs mmcv's compiled op `{op}`, which mmcv-lite lacks. Install a compiled "
        'mmcv 2.1.0: https://mmcv.readthedocs.io/en/latest/get_started/installation.html'
    )


class _StandIn(ModuleType):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        # With no loader, mmengine and mmcv still report that the compiled ops are absent.
        self.__spec__ = ModuleSpec(name, loader=None)

    def __getattr__(self, op: str) -> Callable[..., NoReturn]:
        if op.startswith('_'):
            raise AttributeError(op)
        return lambda *args, **kwargs: _unavailable(op)

    def get_compiler_version(self) -> str:
        return 'not compiled'

    def get_compiling_cuda_version(self) -> str:
        return 'not compiled'

    def nms(self, boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
        boxes = widen(boxes)
        if offset:
            boxes = boxes + boxes.new_tensor([0, 0, offset, offset])
        return torchvision.ops.nms(boxes, scores.to(boxes.dtype), iou_threshold)

    def roi_align_forward(
        self, x: Tensor, rois: Tensor, out: Tensor, *_argmax: Tensor, **options: Any
    ) -> None:
        scale, size, sampling = _roi_options(**options)
        out.copy_(torch.ops.torchvision.roi_align(widen(x), widen(rois), scale, *size, *sampling))

    def roi_align_backward(
        self, grad: Tensor, rois: Tensor, _y: Tensor, _x: Tensor, out: Tensor, **options: Any
    ) -> None:
        scale, size, sampling = _roi_options(**options)
        backward = torch.ops.torchvision._roi_align_backward
        out.copy_(backward(widen(grad), widen(rois), scale, *size, *out.shape, *sampling))


def _roi_options(
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> tuple[float, tuple[int, int], tuple[int, bool]]:
    if pool_mode != 1:
        _unavailable("roi_align with pool_mode='max'")
    return spatial_scale, (aligned_height, aligned_width), (sampling_ratio, aligned)
