"""mmdet's FPN with the same parameters and results, for less work."""

from collections.abc import Sequence
from typing import Any

from mmdet.models.necks import FPN
from mmdet.registry import MODELS
from torch import Tensor

from rdnet_mm.models.layers import Cfg


@MODELS.register_module()
class FastFPN(FPN):
    """Works channels-last inside, and hands on contiguous maps, which any head reads right."""

    def __init__(self, *args: Any, conv_cfg: Cfg | None = None, **options: Any) -> None:
        fast = {'type': 'FastConv2d', 'channels_last': True}
        super().__init__(*args, conv_cfg=conv_cfg or fast, **options)

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(x.contiguous() for x in super().forward(inputs))
