"""Adaptive average pooling that can be exported. ONNX has no such operator."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from rdnet_mm.ops.dispatch import is_tracing


def adaptive_pool(x: Tensor, size: Sequence[int]) -> Tensor:
    """`F.adaptive_avg_pool2d`. When traced it is two matrix products, right for any input size."""
    if not is_tracing():
        return F.adaptive_avg_pool2d(x, (size[0], size[1]))
    return _averages(x.shape[2], size[0], x) @ x @ _averages(x.shape[3], size[1], x).T


def _averages(length: int, bins: int, like: Tensor) -> Tensor:
    """(bins, length). Bin i covers the positions that overlap [i, i + 1) × length / bins."""
    position = torch.arange(length, device=like.device)[None]
    index = torch.arange(bins, device=like.device)[:, None]
    inside = ((position + 1) * bins > index * length) & (position * bins < (index + 1) * length)
    weights = inside.to(like.dtype)
    return weights / weights.sum(dim=1, keepdim=True)
