"""mmseg's UPerHead and FCNHead with the same parameters and results, for less work."""

from collections.abc import Sequence
from typing import Any

import torch
from mmcv.cnn import ConvModule
from mmengine.registry import WEIGHT_INITIALIZERS
from mmseg.models.decode_heads import FCNHead, UPerHead
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.models.decode_heads.psp_head import PPM
from mmseg.models.losses import CrossEntropyLoss
from mmseg.models.utils import resize
from mmseg.registry import MODELS
from torch import Tensor, nn

from rdnet_mm.errors import UserError
from rdnet_mm.nn.layers import channels_last, is_plain
from rdnet_mm.ops.dispatch import is_tracing
from rdnet_mm.ops.transfer import upload
from rdnet_mm.ops.upsample_conv import upsample_add, upsample_conv
from rdnet_mm.ops.upsample_dice import dice_loss, upsample_dice
from rdnet_mm.ops.upsample_loss import upsample_cross_entropy

EPS = torch.finfo(torch.float32).eps  # mmseg adds it to each denominator


@WEIGHT_INITIALIZERS.register_module()
class ShortRunInit:
    """An `init_cfg` under which a decode head learns in hundreds of steps, not thousands.

    Before a BatchNorm, a conv learns as slowly as its weights are large, and mmcv's are up to 14
    times torch's default. mmseg's classifier starts too small to give confident logits.

    Args:
        gain: The std of the classifier's weights, times the square root of its input width.
    """

    def __init__(self, gain: float = 2.4) -> None:
        self.gain = gain

    def __call__(self, head: Any) -> None:
        for layer in head.modules():
            if isinstance(layer, ConvModule):
                layer.conv.reset_parameters()
                layer.is_init = True  # or mmengine would now run mmcv's initialisation
        nn.init.normal_(head.conv_seg.weight, std=self.gain / head.channels**0.5)
        nn.init.zeros_(head.conv_seg.bias)


@MODELS.register_module()
class SoftDiceLoss(nn.Module):
    """One minus the mean Dice score of the classes that are in the batch.

    mmseg's `DiceLoss` pools all classes into one score, so a rare class hardly counts in it.
    """

    loss_name = 'loss_dice'

    def __init__(self, loss_weight: float = 1.0) -> None:
        super().__init__()
        self.loss_weight = loss_weight

    def forward(
        self, logits: Tensor, labels: Tensor, weight: Tensor | None = None, ignore_index: int = 255
    ) -> Tensor:
        """Score (N, classes, H, W) `logits`. A pixel whose `weight` is 0 is ignored too."""
        counted = labels != ignore_index
        if weight is not None:
            counted = counted & (weight > 0)
        return self.loss_weight * dice_loss(logits, labels * counted, counted)


class FusedLossHead(BaseDecodeHead):
    """Computes cross-entropy, alone or followed by `SoftDiceLoss`, without upsampled logits.

    Other losses use mmseg's code.
    """

    def cls_seg(self, feat: Tensor) -> Tensor:
        dropping = is_plain(self.dropout, nn.Dropout2d) and self.dropout.training
        if not (dropping and is_plain(self.conv_seg, nn.Conv2d)):
            return super().cls_seg(feat)
        # Dropping whole channels can scale the classifier's weight, in place of the features.
        kept = self.dropout(feat.new_ones(*feat.shape[:2], 1, 1)).flatten(2)
        weights = kept * self.conv_seg.weight.flatten(1).T
        logits = torch.baddbmm(self.conv_seg.bias, feat.flatten(2).mT, weights)
        return logits.mT.unflatten(2, feat.shape[2:])

    def loss_by_feat(self, seg_logits: Tensor, batch_data_samples: Any) -> dict[str, Tensor]:
        listed = isinstance(self.loss_decode, nn.ModuleList)
        criterion, *others = self.loss_decode if listed else [self.loss_decode]
        dice = others.pop() if others and is_plain(others[-1], SoftDiceLoss) else None
        if others or self.sampler is not None or not _can_fuse(criterion, dice is not None):
            return super().loss_by_feat(seg_logits, batch_data_samples)

        labels = self._stack_batch_gt(batch_data_samples).squeeze(1)
        counted = labels != self.ignore_index
        targets = labels * counted
        classes = seg_logits.shape[1]
        # On a GPU this check would sync, so the runner checks each batch before copying it there.
        if labels.is_cpu and not is_tracing() and targets.max() >= classes:
            raise UserError(
                f'A mask holds the label {targets.max()}, but the head has {classes} classes and '
                f"ignores only {self.ignore_index}. Correct `num_classes` or the data set's labels."
            )

        dtype = torch.promote_types(seg_logits.dtype, torch.float32)
        weights = counted.to(dtype)
        total: Tensor | int = labels.numel()
        if criterion.class_weight is not None:
            class_weight = upload(criterion.class_weight, labels.device, dtype)
            weights = weights * class_weight[targets]
            total = weights.sum()
            if 0 <= self.ignore_index < classes:  # an ignored class has a weight that mmseg counts
                total = class_weight[labels].sum()
        if criterion.avg_non_ignore:
            total = weights.sum()

        arguments = seg_logits, targets, weights, self.align_corners
        if dice is None:
            loss, hits = upsample_cross_entropy(*arguments)
        else:
            (loss, unweighted_dice), hits = upsample_dice(*arguments)
        if criterion.reduction == 'mean':
            loss = loss / (total + EPS)
        losses = {criterion.loss_name: criterion.loss_weight * loss}
        if dice is not None:
            losses[dice.loss_name] = dice.loss_weight * unweighted_dice
        accuracy = 100 * ((hits & counted).sum() + EPS) / (counted.sum() + EPS)
        return {**losses, 'acc_seg': accuracy.view(1)}


def _can_fuse(criterion: Any, with_dice: bool) -> bool:
    return (
        is_plain(criterion, CrossEntropyLoss)
        and not (criterion.use_sigmoid or criterion.use_mask)
        and criterion.reduction in ('mean', 'sum')
        # The fused op would leave a class with no weight out of the Dice loss too.
        and not (with_dice and criterion.class_weight is not None and 0 in criterion.class_weight)
    )


@MODELS.register_module()
class FusedFCNHead(FusedLossHead, FCNHead):
    """`FCNHead` with the fused loss."""


@MODELS.register_module()
class FusedUPerHead(FusedLossHead, UPerHead):
    """`UPerHead` with the fused loss. It convolves coarse levels before upsampling them."""

    def psp_forward(self, inputs: Sequence[Tensor]) -> Tensor:
        x = inputs[-1]
        if not is_plain(self.psp_modules, PPM):
            return super().psp_forward(inputs)
        return self._merge(self.bottleneck, [x, *(pool(x) for pool in self.psp_modules)])

    def _forward_feature(self, inputs: Sequence[Tensor]) -> Tensor:
        return self._merge(self.fpn_bottleneck, self._pyramid(inputs))

    def _pyramid(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The levels from fine to coarse. Intermediate maps are freed on return."""
        inputs = [channels_last(x) for x in self._transform_inputs(inputs)]
        top_down = self.psp_forward(inputs)
        levels = [top_down]
        for i in reversed(range(len(self.lateral_convs))):
            lateral = self.lateral_convs[i](inputs[i])
            top_down = upsample_add(lateral, top_down, self.align_corners)
            levels.insert(0, self._merge(self.fpn_convs[i], [top_down]))
        return levels

    def _merge(self, layer: ConvModule, levels: Sequence[Tensor]) -> Tensor:
        """Apply `layer` to `levels`, resized to the first one and concatenated."""
        if not (is_plain(layer, ConvModule) and is_plain(layer.conv, nn.Conv2d)):
            size, align = levels[0].shape[2:], self.align_corners
            resized = [resize(x, size, mode='bilinear', align_corners=align) for x in levels]
            return layer(torch.cat(resized, dim=1))
        x = upsample_conv(levels, layer.conv.weight, layer.conv.bias, self.align_corners)
        if layer.with_norm:
            x = layer.norm(x)
        return layer.activate(x) if layer.with_activation else x
