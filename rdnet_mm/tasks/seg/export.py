"""The exported graph of a segmentor."""

from typing import Any

import torch
import torch.nn.functional as F

from rdnet_mm.tasks.base import Shape
from rdnet_mm.tasks.export import Exporter


def _full_size_logits(head: Any, maps: Any, size: Shape) -> torch.Tensor:
    return F.interpolate(head(maps), size, mode='bilinear', align_corners=head.align_corners)


EXPORTER = Exporter('decode_head', _full_size_logits)
