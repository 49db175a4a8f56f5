"""Run on the pretend GPU by shape alone, so that a batch of any size is quick.

Weights, and all that is computed from them, are hollow: the pretend tensor wraps a `meta` one.
Labels, boxes and the RPN's outputs keep real values, so that data-dependent code still runs.
"""

import torch
from torch.utils._pytree import tree_map_only

from tests.pretend_gpu import kernels
from tests.pretend_gpu.rules import INDEXING
from tests.pretend_gpu.tensor import GpuTensor, tensors_in

#: With three anchors: the scores, the deltas, and both in one conv.
RPN_CHANNELS = 3, 12, 15
RESHAPES_IN_PLACE = {'squeeze_', 'unsqueeze_', 't_', 'transpose_'}
# Where CUDA's kernels give another memory format than the meta functions do.
GIVES_CONTIGUOUS = 'native_layer_norm', 'native_group_norm', '_log_softmax', '_softmax'
FOLLOWS_ARGUMENT = {
    '_adaptive_avg_pool2d': 0,
    '_adaptive_avg_pool2d_backward': 1,
    'native_batch_norm': 0,
    'native_batch_norm_backward': 1,
    'upsample_bilinear2d': 0,
    'upsample_bilinear2d_backward': 0,
    'upsample_nearest2d': 0,
    'upsample_nearest2d_backward': 0,
}


def hollow(x):
    return GpuTensor(_meta(x.detach()))


def hollow_out(model):
    """Move `model` to the pretend GPU, and take the values out of its parameters."""
    for module in model.to('cuda').modules():
        for name, old in list(module.named_parameters(recurse=False)):
            setattr(module, name, torch.nn.Parameter(hollow(old), old.requires_grad))
    return model


def _meta(x):
    if x.is_meta:
        return x
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device='meta')


def compute(op, name, args, kwargs):
    """The pretend GPU's `compute`, for operators that may have hollow arguments."""
    if not any(x.is_meta for x in tensors_in((args, kwargs))):
        return kernels.compute(op, name, args, kwargs)
    if name == '_local_scalar_dense':
        return 0.0 if args[0].is_floating_point() else 0
    if op._schema.is_mutable and name not in RESHAPES_IN_PLACE and not kernels.is_custom(op):
        written = [kwargs[a.name] for a in op._schema.arguments if a.is_out] or args
        return written[0] if op._schema.returns else None
    if name in INDEXING:
        args = args[0], [index for given in args[1] for index in _as_positions(given)], *args[2:]
    args, kwargs = tree_map_only(torch.Tensor, _meta, (args, kwargs))
    if 'device' in kwargs:
        kwargs['device'] = torch.device('meta')
    result = _hollow_result(op, name, args, kwargs)
    if name == 'convolution' and result.shape[1] in RPN_CHANNELS:
        return torch.empty_like(result, device='cpu').normal_(0, 0.1)
    return _in_cudas_layout(name, args, result)


def _as_positions(index):
    """A mask's values decide the result's shape, so they are read while they are still real."""
    is_mask = index is not None and index.dtype == torch.bool
    return index.nonzero().unbind(1) if is_mask else [index]


def _hollow_result(op, name, args, kwargs):
    if kernels.is_custom(op):
        return op(*args, **kwargs)  # the shape function that it registers
    if name == 'roi_align':
        return args[0].new_empty(len(args[1]), args[0].shape[1], args[3], args[4])
    if name == '_roi_align_backward':
        return args[0].new_empty(args[5:9])
    if name == '_foreach_norm':
        return [x.new_empty(()) for x in args[0]]
    return kernels.compute(op, name, args, kwargs)


def _in_cudas_layout(name, args, result):
    if name.startswith(GIVES_CONTIGUOUS):
        return tree_map_only(torch.Tensor, torch.Tensor.contiguous, result)
    if name not in FOLLOWS_ARGUMENT:
        return result
    layout = kernels.conv_layout(args[FOLLOWS_ARGUMENT[name]])

    def laid_out(x):
        return torch.empty_like(x, memory_format=layout) if x.ndim == 4 else x

    return tree_map_only(torch.Tensor, laid_out, result)
