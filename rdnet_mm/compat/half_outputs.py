"""mmdet makes its anchors, and so its boxes, in the dtype of a head's outputs: 1301 becomes 1304.

Predictions in bfloat16 also crash `CocoMetric` and the visualizers, since NumPy has no such type.
"""

from typing import Any

from mmengine.structures import BaseDataElement
from torch import Tensor, nn

from rdnet_mm.ops.dispatch import widen

_WIDENED = {'BaseDenseHead', 'BBoxHead', 'BaseModel'}


def widen_outputs(model: nn.Module) -> None:
    """Have box heads, and the model itself, return float32 under mixed precision."""
    for module in model.modules():
        if getattr(module, 'returns_float32', False):
            continue
        if any(base.__name__ in _WIDENED for base in type(module).__mro__):
            module.register_forward_hook(_hook)


def _hook(_module: nn.Module, _inputs: Any, outputs: Any) -> Any:
    return _widened(outputs)


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return widen(value) if value.is_floating_point() else value
    if type(value) in (list, tuple):
        return type(value)(map(_widened, value))
    if isinstance(value, BaseDataElement):
        for name, field in list(value.items()):
            if (wide := _widened(field)) is not field:
                setattr(value, name, wide)
    return value
