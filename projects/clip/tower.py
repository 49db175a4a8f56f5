"""RDNet as an image tower. Importing this file adds the configs in `models/` to OpenCLIP.

OpenCLIP takes any other tower than its own through timm's registry, and adds the projection.
"""

from pathlib import Path
from typing import Any

import open_clip
from timm.models import register_model
from torch import Tensor

from rdnet_mm.errors import UserError
from rdnet_mm.nn import RDNet
from rdnet_mm.weights.backbones import BACKBONES
from rdnet_mm.weights.loading import load_backbone


class Tower(RDNet):
    """An RDNet that maps (N, 3, H, W) images to (N, num_features).

    It adds no parameters, so the keys in a CLIP checkpoint are those of `RDNet`. The methods are
    the part of timm's interface that OpenCLIP calls.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(gap_before_final_norm=True, **options)
        self.num_features = self.out_channels[-1]
        self.default_cfg: dict[str, Any] = {}

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(x)[0]

    def reset_classifier(self, num_classes: int) -> None:
        """Do nothing, since the tower has no classifier."""

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.with_cp = enable

    def group_matcher(self) -> dict[str, str]:
        """The layers that `--lock-image` and `--image-layer-decay` count."""
        return {'stem': r'^stem\.', 'blocks': r'^blocks\.(\d+)'}


@register_model
def rdnet_mm_tower(pretrained: bool = False, **options: Any) -> Tower:
    """`options` go to `RDNet`. `pretrained` is `--pretrained-image`, for ImageNet weights."""
    for loader_option in 'pretrained_cfg', 'pretrained_cfg_overlay', 'cache_dir':
        options.pop(loader_option, None)
    tower = Tower(**options)
    if pretrained:
        for spec in BACKBONES.values():
            if spec.type == 'RDNet' and spec.arch == options['arch'] and spec.weights:
                load_backbone(tower, spec.weights)
                return tower
        raise UserError(f'There are no weights for {tower.title}. Drop --pretrained-image.')
    return tower


open_clip.add_model_config(Path(__file__).parent / 'models')
