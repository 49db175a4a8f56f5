"""mmdet's FPN with the same parameters and results, for less work."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from mmdet.models.necks import FPN
from mmdet.registry import MODELS
from torch import Tensor

from rdnet_mm.models.layers import FAST_CONV, Cfg
from rdnet_mm.ops.dispatch import fast_mode, is_tracing, no_autocast


@MODELS.register_module()
class FastFPN(FPN):
    """Works channels-last inside, and under autocast keeps its maps in half precision."""

    def __init__(self, *args: Any, conv_cfg: Cfg | None = None, **options: Any) -> None:
        super().__init__(*args, conv_cfg=conv_cfg or FAST_CONV, **options)

    def forward(self, inputs: Sequence[Tensor], channels_last: bool = False) -> tuple[Tensor, ...]:
        """Return contiguous maps by default, because mmcv's compiled ops misread channels-last."""
        if fast_mode() == 'never' or self.upsample_cfg != {'mode': 'nearest'}:
            outputs = super().forward(inputs)
        else:
            outputs = self._pyramid(inputs)
        return tuple(x if channels_last else x.contiguous() for x in outputs)

    def _pyramid(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        if len(inputs) != len(self.in_channels):
            raise ValueError(
                f'The FPN has in_channels={self.in_channels}, but got {len(inputs)} maps.'
            )
        used = inputs[self.start_level : self.backbone_end_level]
        laterals = [conv(x) for conv, x in zip(self.lateral_convs, used, strict=True)]
        for level in reversed(range(len(laterals) - 1)):
            laterals[level] = _add_upsampled(laterals[level], laterals[level + 1])
        outputs = [self.fpn_convs[level](x) for level, x in enumerate(laterals)]

        sources = {'on_input': used[-1], 'on_lateral': laterals[-1]}
        x = sources.get(self.add_extra_convs, outputs[-1])
        for level in range(len(laterals), self.num_outs):
            if not self.add_extra_convs:
                x = x[:, :, ::2, ::2]  # max pooling with a window of one pixel
            elif self.relu_before_extra_convs and level > len(laterals):
                x = self.fpn_convs[level](x.relu())
            else:
                x = self.fpn_convs[level](x)
            outputs.append(x)
        return outputs


def _add_upsampled(fine: Tensor, coarse: Tensor) -> Tensor:
    """`fine` plus the nearest pixels of `coarse`. At twice the size, that is one broadcast sum."""
    if is_tracing() or fine.shape[2:] != (2 * coarse.shape[2], 2 * coarse.shape[3]):
        with no_autocast(fine):  # autocast would upcast the result to float32
            return fine + F.interpolate(coarse, fine.shape[2:])
    blocks = fine.permute(0, 2, 3, 1).unflatten(2, (-1, 2)).unflatten(1, (-1, 2))
    blocks = blocks + coarse.permute(0, 2, 3, 1)[:, :, None, :, None]
    return blocks.flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)
