"""mmdet's RoI heads with the same parameters and results, which make a batch's targets at once.

They fall back to mmdet's code for assigners, samplers and heads that its R-CNN configs do not use.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from mmdet.models.roi_heads import CascadeRoIHead, StandardRoIHead
from mmdet.registry import MODELS
from torch import Tensor

from rdnet_mm.models import roi_targets, targets
from rdnet_mm.ops.dispatch import fast_mode

Maps = Sequence[Tensor]
Losses = dict[str, Tensor]


@dataclass
class _Stage:
    """The parts of a standard head, or of one stage of a cascade."""

    assigner: Any
    sampler: Any
    cfg: Any
    box_head: Any
    mask_head: Any
    run_box_head: Any
    run_mask_head: Any

    def can_batch(self) -> bool:
        return (
            targets.can_batch(self.assigner, self.sampler)
            and roi_targets.is_plain_box_head(self.box_head)
            and (self.mask_head is None or roi_targets.is_plain_mask_head(self.mask_head))
        )

    def loss(
        self, proposals: Sequence[Tensor], truth: targets.Truth
    ) -> tuple[Losses, roi_targets.Sampled, dict[str, Tensor]]:
        """The losses, the sampled boxes, and the box head's outputs for them."""
        head = self.box_head
        sampled = roi_targets.sample_rois(
            proposals, truth, self.assigner, self.sampler, head.num_classes
        )
        outputs = self.run_box_head(sampled.rois)
        losses = roi_targets.box_losses(head, outputs, sampled, truth, self.cfg.pos_weight)
        if self.mask_head is not None:
            logits = self.run_mask_head(sampled.rois[sampled.positives])['mask_preds']
            losses['loss_mask'] = roi_targets.mask_loss(
                self.mask_head, logits, sampled, truth, self.cfg
            )
        return losses, sampled, outputs


def _can_batch(
    head: Any, stock: type, stages: Sequence[_Stage], proposals: Any, data_samples: Any
) -> bool:
    return (
        fast_mode() != 'never'
        and targets.keeps_methods(head, stock, 'bbox_loss', 'mask_loss')
        and not (head.with_mask and head.share_roi_extractor)
        and all(stage.can_batch() for stage in stages)
        and targets.are_plain_boxes([*proposals, *(each.gt_instances for each in data_samples)])
    )


@MODELS.register_module()
class BatchedStandardRoIHead(StandardRoIHead):
    """`StandardRoIHead`, which assigns, samples and makes the targets of all images at once."""

    def loss(self, x: Maps, rpn_results_list: Any, batch_data_samples: Any) -> Losses:
        stage = _Stage(
            self.bbox_assigner,
            self.bbox_sampler,
            self.train_cfg,
            getattr(self, 'bbox_head', None),
            getattr(self, 'mask_head', None),
            partial(self._bbox_forward, x),
            partial(self._mask_forward, x),
        )
        if not _can_batch(self, StandardRoIHead, [stage], rpn_results_list, batch_data_samples):
            return super().loss(x, rpn_results_list, batch_data_samples)
        proposals = [each.bboxes for each in rpn_results_list]
        return stage.loss(proposals, targets.Truth(batch_data_samples))[0]


@MODELS.register_module()
class BatchedCascadeRoIHead(CascadeRoIHead):
    """`CascadeRoIHead`, which assigns, samples and makes the targets of all images at once."""

    def loss(self, x: Maps, rpn_results_list: Any, batch_data_samples: Any) -> Losses:
        stages = [
            _Stage(
                self.bbox_assigner[i],
                self.bbox_sampler[i],
                self.train_cfg[i],
                self.bbox_head[i],
                self.mask_head[i] if self.with_mask else None,
                partial(self._bbox_forward, i, x),
                partial(self._mask_forward, i, x),
            )
            for i in range(self.num_stages)
        ]
        if not _can_batch(self, CascadeRoIHead, stages, rpn_results_list, batch_data_samples):
            return super().loss(x, rpn_results_list, batch_data_samples)
        truth, metas = targets.Truth(batch_data_samples), [s.metainfo for s in batch_data_samples]
        proposals, losses = [each.bboxes for each in rpn_results_list], {}
        for i, stage in enumerate(stages):
            own, sampled, outputs = stage.loss(proposals, truth)
            for name, value in own.items():
                weighted = 'loss' in name
                losses[f's{i}.{name}'] = value * self.stage_loss_weights[i] if weighted else value
            if stage is stages[-1] or not len(sampled.rois):
                break
            proposals = roi_targets.refine(stage.box_head, outputs, sampled, metas)
        return losses
