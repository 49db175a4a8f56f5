"""mmseg's cross-entropy looks up a class weight for ignored pixels too: `IndexError: index 255`."""

from typing import Any

from mmseg.models.losses import cross_entropy_loss
from torch import Tensor

_stock = cross_entropy_loss.cross_entropy


def patch() -> None:
    """Takes effect for each `CrossEntropyLoss` that is built from now on."""
    cross_entropy_loss.cross_entropy = cross_entropy


def cross_entropy(
    pred: Tensor,
    label: Tensor,
    weight: Tensor | None = None,
    class_weight: Tensor | None = None,
    reduction: str = 'mean',
    avg_factor: Any = None,
    ignore_index: int = -100,
    avg_non_ignore: bool = False,
) -> Tensor:
    """mmseg's function, but `avg_factor` leaves out an `ignore_index` that is not a class."""
    is_a_class = class_weight is not None and 0 <= ignore_index < len(class_weight)
    if class_weight is not None and not is_a_class and avg_factor is None and reduction == 'mean':
        counted = label != ignore_index
        avg_factor = (class_weight[label * counted] * counted).sum()
    return _stock(
        pred, label, weight, class_weight, reduction, avg_factor, ignore_index, avg_non_ignore
    )
