"""All that `export` does differently for each task."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Exporter:
    #: The model's attribute that holds the head to export. None exports the feature maps.
    head: str | None = None
    #: (head, feature maps, input size) -> the exported logits.
    logits: Callable[[Any, Any, Any], Tensor] = lambda head, maps, size: head(maps)
