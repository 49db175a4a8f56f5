"""mmdet makes its anchors, and so its boxes, in the dtype of a head's outputs: 1301 becomes 1304.

Predictions in bfloat16 also crash `CocoMetric` and the visualizers, since NumPy has no such type.
"""

from typing import Any

from mmengine.structures import BaseDataElement
from torch import Tensor, nn

from rdnet_mm.ops.dispatch import upcast

_UPCAST_CLASSES = {'BaseDenseHead', 'BBoxHead', 'BaseModel'}


def upcast_outputs(model: nn.Module) -> None:
    """Have box heads, and the model itself, return float32 under mixed precision."""
    for module in model.modules():
        if getattr(module, 'returns_float32', False):
            continue
        if any(base.__name__ in _UPCAST_CLASSES for base in type(module).__mro__):
            module.register_forward_hook(_hook)


def _hook(_module: nn.Module, _inputs: Any, outputs: Any) -> Any:
    return _upcast_all(outputs)


def _upcast_all(value: Any) -> Any:
    if isinstance(value, Tensor):
        return upcast(value) if value.is_floating_point() else value
    if type(value) in (list, tuple):
        return type(value)(map(_upcast_all, value))
    if isinstance(value, BaseDataElement):
        for name, field in list(value.items()):
            if (wide := _upcast_all(field)) is not field:
                setattr(value, name, wide)
    return value
