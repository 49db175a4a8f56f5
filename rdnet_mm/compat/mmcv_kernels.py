"""Replacements for mmcv's compiled ops, built on torchvision and mmcv's own PyTorch code.

They have the names and signatures of `mmcv._ext`, so most write into the caller's output tensors.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

from rdnet_mm.errors import UserError
from rdnet_mm.ops.dispatch import upcast


def unavailable(op: str) -> NoReturn:
    raise UserError(
        f"This model needs mmcv's compiled op `{op}`, which mmcv-lite lacks. Install a compiled "
        'mmcv 2.1.0: https://mmcv.readthedocs.io/en/latest/get_started/installation.html'
    )


def get_compiler_version() -> str:
    return 'not compiled'


get_compiling_cuda_version = get_compiler_version


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    boxes = upcast(boxes)
    if offset:
        boxes = boxes + boxes.new_tensor([0, 0, offset, offset])
    return torchvision.ops.nms(boxes, scores.to(boxes.dtype), iou_threshold)


def nms_match(detections: Tensor, iou_threshold: float) -> list[list[int]]:
    """For each box that NMS keeps, its index and then those of the boxes that it suppresses."""
    boxes, left = detections[:, :4], detections[:, 4].argsort(descending=True)
    groups = []
    while len(left):
        taken = torchvision.ops.box_iou(boxes[left[:1]], boxes[left])[0] >= iou_threshold
        taken[0] = True
        groups.append(left[taken].tolist())
        left = left[~taken]
    return groups


def roi_align_forward(x: Tensor, rois: Tensor, out: Tensor, *_: Tensor, **options: Any) -> None:
    grid, sampling = _roi_options(options)
    out.copy_(torch.ops.torchvision.roi_align(upcast(x), upcast(rois), *grid, *sampling))


def roi_align_backward(
    grad: Tensor, rois: Tensor, _y: Tensor, _x: Tensor, out: Tensor, **options: Any
) -> None:
    grid, sampling = _roi_options(options)
    backward = torch.ops.torchvision._roi_align_backward
    out.copy_(backward(upcast(grad), upcast(rois), *grid, *out.shape, *sampling))


def _roi_options(options: dict[str, Any]) -> tuple[tuple[float, int, int], tuple[int, bool]]:
    """mmcv's keyword arguments, as the two runs of positional ones that torchvision takes."""
    if options['pool_mode'] != 1:
        unavailable("roi_align with pool_mode='max'")
    grid = options['spatial_scale'], options['aligned_height'], options['aligned_width']
    return grid, (options['sampling_ratio'], options['aligned'])


def _differentiate(
    function: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    grad: Tensor | None,
    into: Sequence[Tensor],
) -> None:
    """Rerun `function` and copy its inputs' gradients to `into`. A `grad` of None means ones."""
    leaves = [upcast(x.detach()).requires_grad_() for x in inputs]
    with torch.enable_grad():
        out = function(*leaves)
    grad = torch.ones_like(out) if grad is None else grad.to(out.dtype)
    for target, value in zip(into, torch.autograd.grad(out, leaves, grad), strict=True):
        target.copy_(value)


def _focal_loss(x: Tensor, target: Tensor, weight: Tensor, gamma: float, alpha: float) -> Tensor:
    classes = x.shape[1]  # this label is the background
    truth = F.one_hot(target, classes + 1)[:, :classes].to(x.dtype)
    margin = x * (2 * truth - 1)
    # (1 - p) ** gamma by way of its logarithm: below gamma 1 the power has no finite slope at 0.
    loss = -F.logsigmoid(margin) * (gamma * F.logsigmoid(-margin)).exp()
    loss = loss * (alpha * truth + (1 - alpha) * (1 - truth))
    return loss * weight[target, None] if weight.numel() else loss


def sigmoid_focal_loss_forward(
    x: Tensor, target: Tensor, weight: Tensor, out: Tensor, **options: float
) -> None:
    out.copy_(_focal_loss(upcast(x), target, weight, **options))


def sigmoid_focal_loss_backward(
    x: Tensor, target: Tensor, weight: Tensor, out: Tensor, **options: float
) -> None:
    _differentiate(lambda x: _focal_loss(x, target, weight, **options), [x], None, [out])


def _deform(options: dict[str, Any]) -> Callable[..., Tensor]:
    """torchvision's deformable conv for `options`, which mmcv's two variants name differently."""
    plain = ('dH', 'dW'), ('padH', 'padW'), ('dilationH', 'dilationW')
    modulated = ('stride_h', 'stride_w'), ('pad_h', 'pad_w'), ('dilation_h', 'dilation_w')
    pairs = [(options[h], options[w]) for h, w in (plain if 'dH' in options else modulated)]

    def convolve(x: Tensor, offset: Tensor, weight: Tensor, *mask: Tensor) -> Tensor:
        x, offset, weight, *masks = map(upcast, (x, offset, weight, *mask))
        height, width = (
            (side + 2 * pad - dilation * (kernel - 1) - 1) // stride + 1
            for side, kernel, stride, pad, dilation in zip(
                x.shape[2:], weight.shape[2:], *pairs, strict=True
            )
        )
        # DyHead passes larger maps than the output, and mmcv reads the start of their memory.
        offset, *masks = (
            t.flatten(1)[:, : t.shape[1] * height * width].unflatten(1, (-1, height, width))
            for t in (offset, *masks)
        )
        return torchvision.ops.deform_conv2d(x, offset, weight, None, *pairs, *masks)

    return convolve


def deform_conv_forward(
    x: Tensor, weight: Tensor, offset: Tensor, out: Tensor, *_: Tensor, **options: Any
) -> None:
    out.copy_(_deform(options)(x, offset, weight))


def deform_conv_backward_input(*tensors: Tensor, **options: Any) -> None:
    x, offset, grad, grad_x, grad_offset, weight, _ = tensors
    convolve = partial(_deform(options), weight=weight.detach())
    _differentiate(convolve, [x, offset], grad, [grad_x, grad_offset])


def deform_conv_backward_parameters(*tensors: Tensor, **options: Any) -> None:
    x, offset, grad, grad_weight, _, _ = tensors
    convolve = partial(_deform(options), x.detach(), offset.detach())
    # The weight is not passed, but the conv is linear in it: any tensor of its shape will do.
    _differentiate(convolve, [grad_weight], grad, [grad_weight])


def modulated_deform_conv_forward(*tensors: Tensor, **options: Any) -> None:
    x, weight, bias, _, offset, mask, out, _ = tensors
    out.copy_(_deform(options)(x, offset, weight, mask))
    if options['with_bias']:
        out += bias.view(-1, 1, 1)


def modulated_deform_conv_backward(*tensors: Tensor, **options: Any) -> None:
    x, weight, _, _, offset, mask, _, grad_x, grad_weight, grad_bias, *rest = tensors
    grad_offset, grad_mask, grad = rest
    into = grad_x, grad_offset, grad_weight, grad_mask
    _differentiate(_deform(options), [x, offset, weight, mask], grad, into)
    if options['with_bias']:
        grad_bias.copy_(grad.sum((0, 2, 3)))


def _attend(shapes: Tensor, value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    from mmcv.ops.multi_scale_deform_attn import multi_scale_deformable_attn_pytorch

    return multi_scale_deformable_attn_pytorch(value, shapes, locations, weights)


def ms_deform_attn_forward(*tensors: Tensor, im2col_step: int) -> Tensor:
    value, shapes, _, locations, weights = tensors
    return _attend(shapes, *map(upcast, (value, locations, weights))).to(value.dtype)


def ms_deform_attn_backward(*tensors: Tensor, im2col_step: int) -> None:
    value, shapes, _, locations, weights, grad, *into = tensors
    _differentiate(partial(_attend, shapes), [value, locations, weights], grad, into)
