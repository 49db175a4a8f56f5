"""Convolve or add feature maps that are first upsampled to one size."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rdnet_mm.ops.checking import Example
from rdnet_mm.ops.dispatch import HALF, FastOp, compute_dtype, is_exporting
from rdnet_mm.ops.resize import resize_taps, tap_matrix
from rdnet_mm.ops.winograd import conv3x3


def upsample_conv_reference(
    levels: Sequence[Tensor], weight: Tensor, bias: Tensor | None, align_corners: bool
) -> Tensor:
    """Resize each of `levels` to the first one's size, concatenate, and convolve with padding 1.

    Args:
        levels: (N, C_i, H_i, W_i) each.
        weight: (C_out, sum of C_i, 3, 3).

    Returns:
        (N, C_out, H_0, W_0).
    """
    size = levels[0].shape[2:]
    resized = [F.interpolate(x, size, mode='bilinear', align_corners=align_corners) for x in levels]
    return F.conv2d(torch.cat(resized, dim=1), weight, bias, padding=1)


def _torch_form(
    levels: Sequence[Tensor], weight: Tensor, bias: Tensor | None, align_corners: bool
) -> Tensor:
    """Mixes each level's channels at its own resolution.

    Resizing and channel mixing commute, so a level at half the size costs a quarter as much.
    """
    if len(levels) == 1:
        return conv3x3(levels[0], weight, bias)
    weights = weight.to(compute_dtype(levels[0])).split([x.shape[1] for x in levels], dim=1)
    out = conv3x3(levels[0], weights[0], bias)
    if is_exporting():
        return out + _exported_sum(levels[1:], weights[1:], out.shape[2:], align_corners)
    for x, part in zip(levels[1:], weights[1:], strict=True):
        if x.shape[2:] == out.shape[2:]:
            out = out + conv3x3(x, part)
        else:
            out = _add_resized(out, _taps(x, part), align_corners, taps=3)
    return out


def _taps(x: Tensor, weight: Tensor) -> Tensor:
    """What each of a 3×3 conv's taps gives at each pixel, as (N, h, row tap, w, column tap, C)."""
    n, in_channels, h, w = x.shape
    taps = F.conv2d(x, weight.permute(2, 3, 0, 1).reshape(-1, in_channels, 1, 1))
    taps = taps.permute(0, 2, 3, 1).reshape(n, h, w, 3, 3, weight.shape[0])
    return taps.transpose(2, 3).contiguous()


def _add_resized(base: Tensor, source: Tensor, align_corners: bool, taps: int) -> Tensor:
    """Add to the (N, C, H, W) `base` a `source` that is laid out as `_taps` gives it."""
    n, channels, height, width = base.shape
    columns = source.reshape(-1, source.shape[3] * taps, channels)
    rows = resize_taps(columns, width, align_corners, taps).reshape(n, -1, width * channels)
    flat = base.permute(0, 2, 3, 1).reshape(n, height, width * channels)
    out = resize_taps(rows, height, align_corners, taps, flat)
    return out.reshape(n, height, width, channels).permute(0, 3, 1, 2)


def _exported_sum(
    levels: Sequence[Tensor], weights: Sequence[Tensor], size: Sequence[int], align_corners: bool
) -> Tensor:
    """The sum of the convs of `levels` at `size`, in the form that ONNX runtimes run fastest.

    They are slow at the transpose in `_taps`, which a product for each row of taps avoids. One
    more product then resizes, shifts and adds up the rows of all levels.
    """
    (height, width), n, channels = size, levels[0].shape[0], weights[0].shape[0]
    rows, matrices = [], []
    for x, weight in zip(levels, weights, strict=True):
        h, w = x.shape[2:]
        down = tap_matrix(h, height, align_corners, 3, x.dtype, x.device)
        across = tap_matrix(w, width, align_corners, 3, x.dtype, x.device)
        pixels = x.permute(0, 2, 3, 1)
        for tap in range(3):
            kernel_row = weight[:, :, tap].permute(1, 2, 0).flatten(1)
            taps = (pixels @ kernel_row).reshape(n * h, 3 * w, channels)
            rows.append((across @ taps).reshape(n, h, width * channels))
            matrices.append(down[:, tap::3])
    out = torch.cat(matrices, dim=1) @ torch.cat(rows, dim=1)
    return out.reshape(n, height, width, channels).permute(0, 3, 1, 2)


def upsample_add_reference(base: Tensor, x: Tensor, align_corners: bool) -> Tensor:
    """`base` plus `x` resized to its size. Both are (N, C, H, W)."""
    return base + F.interpolate(x, base.shape[2:], mode='bilinear', align_corners=align_corners)


def _upsample_add(base: Tensor, x: Tensor, align_corners: bool) -> Tensor:
    """Avoids CUDA's resize, which upcasts under autocast and uses atomic adds in backward."""
    if not (base.is_cuda and base.dtype in HALF) or is_exporting():
        return upsample_add_reference(base, x, align_corners)
    return _add_resized(base, x.permute(0, 2, 3, 1)[:, :, None, :, None], align_corners, taps=1)


def _example(make: Example) -> tuple[Any, ...]:
    levels = [make.features(128, stride) for stride in (1, 2, 4)]
    return levels, make.parameter(128, 3 * 128, 3, 3), make.parameter(128), False


def _add_example(make: Example) -> tuple[Any, ...]:
    return make.features(128), make.features(128, stride=2), False


upsample_conv = FastOp('upsample_conv', upsample_conv_reference, _torch_form, _example)
upsample_add = FastOp('upsample_add', upsample_add_reference, _upsample_add, _add_example)
