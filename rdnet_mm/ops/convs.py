"""Convs that keep the size, and their gradients, for ops that write their own backward pass."""

import torch
import torch.nn.functional as F
from torch import Tensor

#: On AMD processors MKL's matmul does not use AVX-512, and oneDNN's conv does.
CONV_IS_FASTER = torch.backends.cpu.get_cpu_capability() == 'AVX512'
#: oneDNN's fast path for a depthwise weight's gradient needs a kernel at most this wide, so wider
#: kernels are differentiated in vertical strips.
STRIP = 3

#: The gradients of the input, the weight and the bias.
Gradients = tuple[Tensor, Tensor, Tensor]


def depthwise(x: Tensor, weight: Tensor, bias: Tensor | None, dilation: int) -> Tensor:
    return F.conv2d(x, weight, bias, 1, weight.shape[2] // 2 * dilation, dilation, len(weight))


def depthwise_backward(
    grad: Tensor, x: Tensor, weight: Tensor, dilation: int, bias: bool = True
) -> Gradients:
    size = weight.shape[3]
    reach = size // 2 * dilation
    if not x.is_cpu or dilation > 1 or not STRIP < size <= min(x.shape[2:]):
        return _backward(grad, x, weight, [reach, reach], dilation, (True, True, bias))

    def d_strip(left: int) -> Tensor:
        strip = weight[..., left : left + STRIP]
        seen = F.pad(x, (reach - left, left + strip.shape[3] - 1 - reach))  # negative pads crop
        return _backward(grad, seen, strip, [reach, 0], wanted=(False, True, False))[1]

    d_weight = torch.cat([d_strip(left) for left in range(0, size, STRIP)], dim=3)
    # This gradient needs only the shape of `x`. `grad` has the same, and need not be copied.
    d_x = _backward(grad, grad, weight, [reach, reach], wanted=(True, False, False))[0]
    return d_x, d_weight, grad.sum((0, 2, 3))


def pointwise(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A 1×1 conv of (P, C) pixels."""
    if _runs_as_conv(x):
        return pixels(F.conv2d(_image(x), weight, bias))
    return F.linear(x, weight.flatten(1), bias)


def pointwise_backward(grad: Tensor, x: Tensor, weight: Tensor) -> Gradients:
    if _runs_as_conv(x):
        d_x, d_weight, d_bias = _backward(_image(grad), _image(x), weight, [0, 0])
        return pixels(d_x), d_weight, d_bias
    return grad @ weight.flatten(1), (grad.T @ x).view_as(weight), grad.sum(0)


def _runs_as_conv(x: Tensor) -> bool:
    # By default a GPU runs float32 convs on its tensor cores, and float32 matrix products not.
    return CONV_IS_FASTER if x.is_cpu else x.dtype == torch.float32


def pixels(image: Tensor) -> Tensor:
    """(N, C, H, W) as (N·H·W, C)."""
    return image.permute(0, 2, 3, 1).flatten(0, 2)


def image_like(rows: Tensor, image: Tensor) -> Tensor:
    """The inverse of `pixels`: contiguous `rows` as a channels-last map of the size of `image`."""
    return rows.view(image.shape[0], *image.shape[2:], rows.shape[-1]).permute(0, 3, 1, 2)


def _image(x: Tensor) -> Tensor:
    return x[None, None].permute(0, 3, 1, 2)


def _backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    padding: list[int],
    dilation: int = 1,
    wanted: tuple[bool, bool, bool] = (True, True, True),
) -> Gradients:
    geometry = [1, 1], padding, [dilation] * 2, False, [0, 0], x.shape[1] // weight.shape[1]
    return torch.ops.aten.convolution_backward(grad, x, weight, [len(weight)], *geometry, wanted)
