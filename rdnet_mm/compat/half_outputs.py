"""mmdet makes anchors and boxes in the dtype of a head's outputs. In bfloat16, 1301 becomes 1304.

Predictions in bfloat16 also crash `CocoMetric` and the visualizers, since NumPy has no such type.
"""

from typing import Any

from mmengine.model import BaseModel
from mmengine.structures import BaseDataElement
from torch import Tensor, nn

from rdnet_mm.compat.classes import imported_classes
from rdnet_mm.ops.dispatch import upcast


def upcast_outputs(model: nn.Module) -> None:
    """Have box heads, and the model itself, return float32 under mixed precision."""
    heads = 'dense_heads.base_dense_head.BaseDenseHead', 'roi_heads.BBoxHead'
    kinds = BaseModel, *imported_classes(*(f'mmdet.models.{head}' for head in heads))
    for module in model.modules():
        if isinstance(module, kinds) and not getattr(module, 'returns_float32', False):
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
            if (converted := _upcast_all(field)) is not field:
                setattr(value, name, converted)
    return value
