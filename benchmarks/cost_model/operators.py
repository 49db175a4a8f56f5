"""What one operator costs on a GPU, with the passes that CUDA's kernels make inside.

By default an operator is one launch that reads its arguments and writes its results. Each rule
below corrects that for some operators.
"""

from dataclasses import dataclass
from math import ceil, prod
from typing import Any

import torch
from torch.utils import flop_counter

from tests.pretend_gpu.kernels import HALF, conv_layout, is_custom
from tests.pretend_gpu.tensor import tensors_in

#: These launch no kernel, though they are not views.
FREE = {
    *('empty', 'empty_like', 'empty_strided', 'new_empty', 'new_empty_strided', 'lift_fresh'),
    *('_unsafe_view', 'squeeze_', 'unsqueeze_', 't_', 'transpose_'),
    *('_local_scalar_dense', '_has_compatible_shallow_copy_type'),
}
RULES = {}
#: These kernels of ours compute more than their bytes suggest. Each has the argument whose values
#: it visits, and its instructions for each value, from the loops of its sm_90 binary. The loss
#: visits each label once for each class, and its backward kernel does so some 3.4 times over.
INSTRUCTIONS = {
    'gelu_linear': (0, 37),
    'gelu_linear_backward': (1, 72),
    'upsample_cross_entropy': (1, 55),
    'upsample_cross_entropy_backward': (1, 135),
}


@dataclass
class Cost:
    launches: int = 0
    #: In bytes.
    read: int = 0
    written: int = 0
    flops: int = 0
    on_tensor_cores: bool = False
    #: Turns of a loop that one thread block takes alone, while the rest of the card idles.
    serial_turns: int = 0
    #: Scalar instructions, summed over the threads. Only `INSTRUCTIONS` counts them.
    instructions: int = 0

    def add_pass(self, count):
        """One more kernel, which reads and writes `count` bytes."""
        self.launches += 1
        self.read += count
        self.written += count

    def add_copies(self, tensors):
        for x in tensors:
            self.add_pass(size(x))


@dataclass
class Call:
    op: Any
    args: tuple
    kwargs: dict
    result: Any

    def __post_init__(self):
        self.name = self.op.overloadpacket.__name__
        self.inputs, self.outputs = tensors_in(self.args), tensors_in(self.result)


def size(*tensors):
    """Their bytes, with a broadcast axis counted once."""
    return sum(
        x.element_size() * prod(n for n, s in zip(x.shape, x.stride(), strict=True) if s or not n)
        for x in tensors
    )


def cost_of(call):
    if call.op.is_view or call.name in FREE or (call.outputs and not size(*call.outputs)):
        return Cost()
    half = bool(call.inputs) and call.inputs[0].dtype in HALF
    cost = Cost(1, size(*call.inputs), size(*call.outputs), on_tensor_cores=half)
    if is_custom(call.op):
        _custom(call, cost)
    elif call.name.startswith(('_foreach', '_fused', '_amp_foreach')):
        _multi_tensor(call, cost)
    elif call.name.startswith('upsample') and 'backward' in call.name:
        cost.launches, cost.written = 2, 2 * cost.written  # it zeroes the result, then adds to it
    elif call.name in RULES:
        RULES[call.name](call, cost)
    return cost


def rule(*names):
    return lambda function: RULES.update(dict.fromkeys(names, function))


def _custom(call, cost):
    """A custom op is taken to be one kernel, with the FLOP formula that it registers."""
    arguments = zip(call.args, call.op._schema.arguments, strict=False)
    cost.written += size(*tensors_in([x for x, argument in arguments if argument.is_write]))
    if formula := flop_counter.flop_registry.get(call.op.overloadpacket):
        cost.flops = formula(*call.args, **call.kwargs, out_val=call.result)
    if call.name in INSTRUCTIONS:
        argument, each = INSTRUCTIONS[call.name]
        classes = call.args[0].shape[-1] if 'cross_entropy' in call.name else 1
        cost.instructions = each * classes * call.args[argument].numel()


def _multi_tensor(call, cost):
    """A launch takes a limited number of tensors, and 320 chunks of 65,536 elements."""
    tensors = next(x for x in call.args if isinstance(x, list) and tensors_in(x))
    adam = 'fused' in call.name
    chunks = sum(ceil(x.numel() / 65536) for x in tensors)
    cost.launches = max(ceil(len(tensors) / (36 if adam else 64)), ceil(chunks / 320))
    if call.op._schema.is_mutable:
        cost.written = size(*tensors) * (3 if adam else 1)  # Adam also writes both moments


@rule('zeros_like', 'ones_like', 'full_like', 'new_zeros', 'new_ones', 'new_full')
def _like(call, cost):
    cost.read = 0


@rule('zero_', 'fill_', 'bernoulli_', 'copy_')
def _overwrite(call, cost):
    cost.read = size(*call.inputs[1:])


@rule('mm', 'bmm', 'addmm', 'baddbmm')
def _matmul(call, cost):
    a, b = call.inputs[-2:]
    cost.flops = 2 * call.result.numel() * a.shape[-1]
    if call.name == 'baddbmm':  # the bias is first copied into the result
        cost.add_pass(size(call.result))
    cost.add_copies(x for x in (a, b) if 1 not in x.stride()[-2:])


@rule('convolution')
def _conv(call, cost):
    x, weight, bias, *_, transposed, _, groups = call.args
    _conv_passes(cost, 1, x, weight, call.result, transposed, groups)
    if bias is not None:  # cuDNN leaves it to a separate kernel
        cost.add_pass(size(call.result))


@rule('convolution_backward')
def _conv_backward(call, cost):
    grad, x, weight, *_, transposed, _, groups, wanted = call.args
    for_x, for_weight, _ = wanted
    cost.launches = sum(wanted)
    cost.read = size(grad) * sum(wanted) + size(weight) * for_x + size(x) * for_weight
    _conv_passes(cost, for_x + for_weight, x, weight, grad, transposed, groups)


def _conv_passes(cost, passes, x, weight, y, transposed, groups):
    cost.flops = passes * 2 * (x if transposed else y).numel() * weight[0].numel()
    if groups > 1 and weight.shape[1] == 1:  # depthwise
        cost.on_tensor_cores = False
    layout = conv_layout(x, weight)
    cost.add_copies(t for t in (x, weight, y) if not t.is_contiguous(memory_format=layout))
    if layout != torch.channels_last and cost.on_tensor_cores and weight.shape[2] > 1:
        cost.add_copies([x, weight, y] * passes)  # tensor cores take channels last


@rule('native_layer_norm', '_log_softmax', '_softmax', 'topk')
def _rowwise(call, cost):
    _make_contiguous(cost, call.inputs[:1])


@rule('native_layer_norm_backward')
def _layer_norm_backward(call, cost):
    cost.launches, cost.read = 2, 2 * cost.read
    _make_contiguous(cost, call.inputs[:2])


@rule('native_group_norm')
def _group_norm(call, cost):
    x, groups = call.args[0], call.args[6]
    cost.launches, cost.read = 3, 2 * cost.read
    cost.serial_turns = x[0].numel() // groups // 512  # one block of 512 threads reduces a group
    _make_contiguous(cost, [x])


@rule('native_group_norm_backward')
def _group_norm_backward(call, cost):
    cost.launches, cost.read = 4, 2 * cost.read
    _make_contiguous(cost, call.inputs[:2])


def _make_contiguous(cost, tensors):
    cost.add_copies(x for x in tensors if not x.is_contiguous())


@rule('native_batch_norm', 'native_batch_norm_backward')
def _batch_norm(call, cost):
    cost.launches, cost.read = 3, 2 * cost.read


@rule('nll_loss_forward', 'nll_loss2d_forward', 'nll_loss_backward', 'nll_loss2d_backward')
def _nll_loss(call, cost):
    """It reads only the targets' scores. Backward first zeroes its result."""
    backward = 'backward' in call.name
    cost.launches += backward
    cost.read -= size(call.args[backward])


@rule('gather', 'index', 'index_select')
def _gather(call, cost):
    cost.read += cost.written - size(call.args[0])
    cost.launches += 3 * any(x.dtype == torch.bool for x in call.inputs[1:])  # a `nonzero`


@rule('scatter_', 'index_put_', '_index_put_impl_')
def _scatter(call, cost):
    cost.read -= size(call.args[0])
    cost.written = min(cost.read, cost.written)


@rule('roi_align', '_roi_align_backward')
def _roi_align(call, cost):
    cost.launches, cost.read = 2, min(cost.read, 4 * cost.written)


@rule('nonzero')
def _nonzero(call, cost):
    cost.launches = 3


@rule('cat')
def _cat(call, cost):
    """One kernel needs inputs of one dtype and one dense layout. Otherwise each is copied."""
    layouts = [torch.contiguous_format] + [torch.channels_last] * (call.result.ndim == 4)
    alike = any(all(x.is_contiguous(memory_format=f) for x in call.inputs) for f in layouts)
    if not alike or len({x.dtype for x in call.inputs}) > 1:
        cost.launches = len(call.inputs)
