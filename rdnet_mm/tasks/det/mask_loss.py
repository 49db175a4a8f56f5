"""Keep the objects that have no outline out of a detector's mask loss."""

from typing import Any

from torch import Tensor, nn

from rdnet_mm.errors import UserError
from rdnet_mm.tasks.dataset_check import leaves


def skip_unlabelled_masks(model: nn.Module, dataset: Any) -> None:
    """Make `model` pass over the empty masks that `ObjectDataset` gives to such objects.

    A data set in which every object has an outline leaves the model as it is.
    """
    files = [leaf for leaf in leaves(dataset) if getattr(leaf, 'maskless', 0)]
    modules: dict[str, Any] = dict(model.named_modules())
    heads = [name for name in modules if name.endswith(('mask_head', 'panoptic_head'))]
    if not files or not heads:
        return
    outlined = [m for m in modules.values() if getattr(getattr(m, 'loss_mask', 0), 'use_mask', 0)]
    if not outlined:
        raise UserError(
            f'{files[0].maskless:,} object(s) in {files[0].label_source[0]} have no outline, and '
            "this model's mask loss cannot leave them out. Outline them, or remove them."
        )
    for head in outlined:
        head.loss_mask = OutlinedLoss(head.loss_mask)


class OutlinedLoss(nn.Module):
    """A mask head's mean cross-entropy, over only the RoIs whose target is not empty."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.loss_weight = stock.loss_weight

    def forward(self, logits: Tensor, targets: Tensor, labels: Tensor) -> Tensor:
        """`logits` is (RoIs, classes, H, W), `targets` (RoIs, H, W) and `labels` (RoIs,)."""
        own = logits.take_along_dim(labels.view(-1, 1, 1, 1), dim=1).squeeze(1)
        losses = nn.functional.binary_cross_entropy_with_logits(own, targets, reduction='none')
        outlined = targets.flatten(1).any(dim=1)
        total = (losses.mean(dim=(1, 2)) * outlined).sum()
        return (self.loss_weight * total / outlined.sum().clamp(min=1))[None]
