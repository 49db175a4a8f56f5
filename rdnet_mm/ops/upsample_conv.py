"""A 3×3 conv over feature maps that are first upsampled to one size and concatenated."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from rdnet_mm.ops.resize import resize_taps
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


def upsample_conv(
    levels: Sequence[Tensor], weight: Tensor, bias: Tensor | None, align_corners: bool
) -> Tensor:
    """`upsample_conv_reference`, with each level's channels mixed at its own resolution.

    Resizing and channel mixing commute, so a level at half the size costs a quarter as much.
    """
    weights = weight.split([x.shape[1] for x in levels], dim=1)
    out = conv3x3(levels[0], weights[0], bias)
    for x, part in zip(levels[1:], weights[1:], strict=True):
        if x.shape[2:] == out.shape[2:]:
            out += conv3x3(x, part)
        else:
            out += _conv_then_resize(x, part, out.shape[2], out.shape[3], align_corners)
    return out


def _conv_then_resize(
    x: Tensor, weight: Tensor, height: int, width: int, align_corners: bool
) -> Tensor:
    n, in_channels, h, w = x.shape
    channels = len(weight)
    # One 1×1 conv gives all nine taps, as channels in the order (row tap, column tap, channel).
    taps = F.conv2d(x, weight.permute(2, 3, 0, 1).reshape(9 * channels, in_channels, 1, 1))
    taps = taps.permute(0, 2, 3, 1).reshape(n, h, w, 3, 3 * channels).transpose(2, 3)
    rows = resize_taps(taps.reshape(n * h * 3, w * 3, channels), width, align_corners)
    out = resize_taps(rows.reshape(n, h * 3, width * channels), height, align_corners)
    return out.reshape(n, height, width, channels).permute(0, 3, 1, 2)
