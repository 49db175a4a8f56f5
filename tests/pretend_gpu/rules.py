"""What CUDA refuses though a CPU allows it, and which operators make the host wait."""

import torch

from tests.pretend_gpu.device import DEVICE

COPIES = {'_to_copy', 'copy_'}
INDEXING = {'index', 'index_put', 'index_put_', '_index_put_impl_'}
PRODUCTS = {'mm', 'bmm', 'addmm', 'baddbmm', 'convolution', 'convolution_backward'}
ONE_DTYPE = PRODUCTS | {'native_layer_norm', 'native_group_norm'}
#: These give the host a value, or a tensor whose shape depends on the values.
READ_BACK = {
    '_local_scalar_dense',
    '_unique',
    '_unique2',
    'allclose',
    'bincount',
    'equal',
    'masked_select',
    'nms',
    'nonzero',
    'unique_consecutive',
    'unique_dim',
}


def check(op, name, args, tensors):
    """Raise what CUDA would for this call, in which some of the `tensors` are on the device."""
    if name in INDEXING and args[0].is_cuda:  # indices, and one value, may come from the host
        if name != 'index' and not args[2].is_cuda and args[2].ndim:
            raise RuntimeError(f'{op}: the values are on the CPU')
    elif name not in COPIES and name != '_has_compatible_shallow_copy_type':
        writes_host = op._schema.is_mutable and torch.is_tensor(args[0]) and not args[0].is_cuda
        if writes_host or any(x.ndim and not x.is_cuda for x in tensors):
            raise RuntimeError(f'{op}: expected all tensors on one device, found cuda:0 and cpu')
    if name in ONE_DTYPE and len({x.dtype for x in tensors}) > 1:
        raise RuntimeError(f'{op}: CUDA takes one dtype, not {[x.dtype for x in tensors]}')
    if name in PRODUCTS and not tensors[0].is_floating_point():
        raise RuntimeError(f'{op}: CUDA has no kernel for {tensors[0].dtype}')
    if name in ('_fused_adam_', '_fused_adamw_'):
        _check_fused_adam(*args[:4])


def _check_fused_adam(*lists):
    def layout(x):
        axes = zip(x.stride(), x.shape, strict=True)
        return x.dtype, [stride for stride, size in axes if size != 1 or DEVICE.old_fused_rule]

    for parameter, *others in zip(*lists, strict=True):
        if any(layout(x) != layout(parameter) for x in others):
            raise RuntimeError(
                'params, grads, exp_avgs, and exp_avg_sqs must have same dtype, device, and '
                f'layout: {tuple(parameter.shape)} has strides {parameter.stride()}, and the '
                f'others {[x.stride() for x in others]}'
            )


def transfer(name, args, kwargs, to_device):
    """('to device' or 'to host', whether it blocks) for a copy between the two, or else None."""
    if name == '_to_copy' and args[0].is_cuda != to_device:
        return 'to device' if to_device else 'to host', not kwargs.get('non_blocking')
    if name == 'copy_' and torch.is_tensor(args[1]) and args[0].is_cuda != args[1].is_cuda:
        return 'to device' if args[0].is_cuda else 'to host', args[2:] != (True,)
    return None


def reason_to_wait(op, name, args, kwargs):
    """Why the host waits for this operator, other than for a `transfer`, or None."""
    if name in READ_BACK:
        return name
    if op is torch.ops.aten.repeat_interleave.Tensor and kwargs.get('output_size') is None:
        return name
    if name not in INDEXING:
        return None
    indices = [index for index in args[1] if index is not None]
    if any(index.is_cuda and index.dtype == torch.bool for index in indices):
        # torch turns `x[mask] = number` into `masked_fill_`, which needs no count.
        fills = name != 'index' and len(indices) == 1 and not args[2].is_cuda
        return None if fills else 'boolean index'
    return None if all(index.is_cuda for index in indices) else 'index from host'
