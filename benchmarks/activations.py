"""Measure the activations that a forward pass stores, for the benchmarks and the tests."""

import torch
from torch import Tensor, nn

from rdnet_mm.analysis.cost import Work


def saved_bytes(forward: Work, model: nn.Module) -> int:
    """The memory that `forward` keeps for backward, other than `model`'s parameters."""
    storages = {}

    def keep(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        forward()
    for parameter in model.parameters():
        storages.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())
