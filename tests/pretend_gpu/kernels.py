"""Run an operator on the CPU, with the results that CUDA gives where the two differ."""

import torch
from torch._prims_common import suggest_memory_format
from torch.utils._pytree import tree_map_only

from tests.pretend_gpu.rules import PRODUCTS

HALF = torch.float16, torch.bfloat16


def is_custom(op):
    return op.namespace not in ('aten', 'prims', 'torchvision')


def conv_layout(*tensors):
    """The memory format that cuDNN chooses for a conv, from its input and its weight."""
    last = any(x.ndim == 4 and suggest_memory_format(x) == torch.channels_last for x in tensors)
    return torch.channels_last if last else torch.contiguous_format


def compute(op, name, args, kwargs):
    if is_custom(op) and op.has_kernel_for_dispatch_key(torch.DispatchKey.CUDA):
        # A Triton kernel: the interpreter runs it on the CPU's memory.
        return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CUDA), *args, **kwargs)
    if name in ('_softmax', '_log_softmax') and args[2]:  # only CUDA has `half_to_float`
        return op(args[0].float(), args[1], False)
    if name in ('_softmax_backward_data', '_log_softmax_backward_data'):
        return op(*args[:3], args[0].dtype).to(args[3])
    if name in ('native_layer_norm', 'native_layer_norm_backward') and args[0].dtype in HALF:
        return _layer_norm(op, name, args)
    if name in PRODUCTS and kwargs.get('out') is None:
        return _product(op, name, args, kwargs)
    return op(*args, **kwargs)


def _layer_norm(op, name, args):
    """CUDA accumulates in float32, and keeps the mean and the inverse std in it."""
    first, *rest = op(*tree_map_only(torch.Tensor, torch.Tensor.float, args))
    rounded = tree_map_only(torch.Tensor, lambda x: x.to(args[0].dtype), (first, *rest))
    return (rounded[0], *rest) if name == 'native_layer_norm' else rounded


def _product(op, name, args, kwargs):
    """Tensor cores accumulate in float32 and round once."""
    dtype = next((x for x in args if isinstance(x, torch.dtype)), args[0].dtype)  # `out_dtype`
    operands = [x for x in args if not isinstance(x, torch.dtype)]
    if args[0].dtype in HALF:
        operands = tree_map_only(torch.Tensor, torch.Tensor.float, operands)
    result = op.overloadpacket.default(*operands, **kwargs)
    if not name.startswith('convolution') or args[0].ndim != 4:
        return tree_map_only(torch.Tensor, lambda x: x.to(dtype), result)
    layout = conv_layout(*(args[:2] if name == 'convolution' else args[1:3]))

    def as_cudnn_gives(x):
        own = layout if x.ndim == 4 else torch.contiguous_format
        return torch.empty_like(x, dtype=dtype, memory_format=own).copy_(x)

    return tree_map_only(torch.Tensor, as_cudnn_gives, result)
