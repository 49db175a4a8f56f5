"""Give a fused optimizer its gradients and moments in the memory layout of their parameter.

Its kernels treat all of them as flat memory. Before torch 2.5, CUDA's also need equal strides on
axes of size 1, which autograd does not promise: a channels-last 1×1 conv is the usual case.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


def match_layouts(optimizer: Any) -> None:
    """Have a fused `optimizer` match the layouts before each step, and after it loads a state."""
    fused = isinstance(optimizer, Optimizer) and any(g.get('fused') for g in optimizer.param_groups)
    if fused and _match_gradients not in optimizer._optimizer_step_pre_hooks.values():
        optimizer.register_step_pre_hook(_match_gradients)
        optimizer.register_load_state_dict_post_hook(_match_moments)


def _match_gradients(optimizer: Optimizer, *_: Any) -> None:
    for group in optimizer.param_groups:
        for parameter in group['params']:
            if (gradient := parameter.grad) is not None and gradient.stride() != parameter.stride():
                parameter.grad = _laid_out_as(parameter, gradient)


def _match_moments(optimizer: Optimizer) -> None:
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            if isinstance(value, Tensor) and value.shape == parameter.shape:
                state[name] = _laid_out_as(parameter, value)


def _laid_out_as(parameter: Tensor, tensor: Tensor) -> Tensor:
    axes = zip(parameter.shape, parameter.stride(), tensor.stride(), strict=True)
    if all(size == 1 or wanted == found for size, wanted, found in axes):
        return tensor.as_strided(parameter.shape, parameter.stride())  # the same memory
    return torch.empty_like(parameter, dtype=tensor.dtype).copy_(tensor)
