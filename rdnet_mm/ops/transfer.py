"""Copies to a device that do not make the host wait."""

from typing import Any

import torch
from torch import Tensor


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A host tensor, array or nested list as a tensor on `device`.

    A plain `.to(device)` waits for all the work that is queued on a GPU. A copy from pinned memory
    is queued too, and returns at once.
    """
    tensor = torch.as_tensor(values, dtype=dtype)
    if device.type != 'cuda':
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)
