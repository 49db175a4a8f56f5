"""LCFNet's neck and head for mmpretrain. They fit any backbone that returns feature maps."""

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.model import BaseModule
from mmpretrain.models.heads import ClsHead
from mmpretrain.registry import MODELS
from torch import Tensor

from rdnet_mm import nn
from rdnet_mm.errors import UserError
from rdnet_mm.models.layers import Cfg, layer_options
from rdnet_mm.ops.decorrelation import ensemble_terms


@MODELS.register_module()
class LCFNeck(nn.LCFNeck, BaseModule):
    """`rdnet_mm.nn.LCFNeck`, with `norm_cfg` and `act_cfg`."""

    def __init__(self, *args: Any, init_cfg: Cfg | None = None, **options: Any) -> None:
        super().__init__(*args, **layer_options(options))
        self.init_cfg = init_cfg


@MODELS.register_module()
class DecorrelationLoss(torch.nn.Module):
    """The sub-networks' cross-entropies, plus `weight` times their distances from the ensemble.

    Args:
        weight: The paper's λ. Below 0 it pushes the sub-networks apart; above 0 it distils.
        ensemble: 'logits' or 'probabilities': what is averaged for the ensemble's prediction.
    """

    def __init__(
        self, weight: float = -0.7, label_smoothing: float = 0.0, ensemble: str = 'logits'
    ) -> None:
        super().__init__()
        if not weight > -1:
            raise UserError(
                f'The decorrelation weight λ={weight} must be above -1. At -1 no sub-network has '
                'to be right by itself, and below it the loss has no minimum. The paper uses -0.7.'
            )
        if ensemble not in ('logits', 'probabilities'):
            raise UserError(f"ensemble={ensemble!r} must be 'logits' or 'probabilities'.")
        self.weight, self.label_smoothing, self.ensemble = weight, label_smoothing, ensemble

    def forward(self, logits: Tensor, target: Tensor) -> dict[str, Tensor]:
        fit, distance = ensemble_terms(logits, target, self.label_smoothing, self.ensemble)
        return {'loss_ce': fit, 'loss_decorrelation': self.weight * distance}


@MODELS.register_module()
class LCFHead(ClsHead):
    """Light sub-networks whose logits are averaged.

    Args:
        loss: The arguments of `DecorrelationLoss`.
        options: Those of `rdnet_mm.nn.SubNetworks`, with `norm_cfg` and `act_cfg`.
    """

    def __init__(
        self,
        num_classes: int,
        in_channels: int,
        loss: Cfg | None = None,
        init_cfg: Cfg | None = None,
        **options: Any,
    ) -> None:
        loss = {'type': 'DecorrelationLoss', **(loss or {})}
        if not str(loss['type']).endswith('DecorrelationLoss'):
            raise UserError(
                f'LCFHead takes a DecorrelationLoss, not {loss["type"]}. '
                'Add `_delete_=True` to `head` to drop the inherited loss.'
            )
        super().__init__(loss=loss, init_cfg=init_cfg)
        self.num_classes, self.in_channels = num_classes, in_channels
        self.subnets = nn.SubNetworks(in_channels, num_classes, **layer_options(options))

    def pre_logits(self, feats: Sequence[Tensor]) -> Tensor:
        """The sub-networks' features side by side, (B, n × D)."""
        return self.subnets.features(feats[-1]).flatten(1)

    def forward(self, feats: Sequence[Tensor]) -> Tensor:
        return self.subnets(feats[-1]).mean(dim=1)

    def loss(self, feats: Sequence[Tensor], data_samples: Sequence[Any]) -> dict[str, Tensor]:
        if 'gt_score' in data_samples[0]:  # Mixup and CutMix leave soft labels here
            target = torch.stack([sample.gt_score for sample in data_samples])
        else:
            target = torch.cat([sample.gt_label for sample in data_samples])
        return self.loss_module(self.subnets(feats[-1]), target)

    def predict(self, feats: Sequence[Tensor], data_samples: Any = None) -> list[Any]:
        logits = self.subnets(feats[-1])
        samples = self._get_predictions(logits.mean(dim=1), data_samples)
        for sample, own in zip(samples, logits, strict=True):
            sample.subnet_logits = own
        return samples
