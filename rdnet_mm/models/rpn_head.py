"""mmdet's RPNHead with the same parameters and results, for less work."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmdet.models.dense_heads import RPNHead
from mmdet.models.losses import CrossEntropyLoss, L1Loss, SmoothL1Loss
from mmdet.models.task_modules import AnchorGenerator
from mmdet.registry import MODELS
from mmengine.structures import InstanceData
from torch import Tensor, nn

from rdnet_mm.models import targets
from rdnet_mm.models.anchors import AnchorCache
from rdnet_mm.nn.layers import channels_last, is_plain
from rdnet_mm.ops.detection import boxes as box_ops
from rdnet_mm.ops.detection.matching import BACKGROUND, NEITHER
from rdnet_mm.ops.detection.nms import grouped_nms
from rdnet_mm.ops.detection.sparse_head import Pair, dense_head, flatten_levels, sparse_head
from rdnet_mm.ops.dispatch import compute_dtype, fast_mode, is_tracing, upcast
from rdnet_mm.ops.transfer import upload

Maps = Sequence[Tensor]


@MODELS.register_module()
class SparseRPNHead(RPNHead):
    """Samples the anchors first, and computes the loss at their positions alone.

    Targets and proposals are made for all images and levels at once. It falls back to mmdet's code
    if a layer has hooks, or for settings that mmdet's R-CNN configs do not use.
    """

    #: Tells `upcast_outputs` to add no hook, since a hook makes the loss fall back to mmdet's.
    returns_float32 = True

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._anchors = AnchorCache(self.prior_generator)

    def forward(self, x: Maps) -> tuple[list[Tensor], list[Tensor]]:
        """The scores and deltas of each level, in float32: the proposals take their dtype."""
        if is_tracing() or not self._can_fuse():
            scores, deltas = super().forward(x)
            return list(map(upcast, scores)), list(map(upcast, deltas))
        convs, widths = self._convs(x[0]), [self.rpn_cls.out_channels, self.rpn_reg.out_channels]
        outputs = [upcast(dense_head(channels_last(m), *convs)).split(widths, 1) for m in x]
        return [scores for scores, _ in outputs], [deltas for _, deltas in outputs]

    def loss(self, x: Maps, batch_data_samples: Sequence[Any]) -> dict[str, Any]:
        if not self._can_sample_first(batch_data_samples):
            return super().loss(x, batch_data_samples)
        return self._sparse_loss(list(map(channels_last, x)), batch_data_samples)

    def loss_and_predict(
        self, x: Maps, batch_data_samples: Sequence[Any], proposal_cfg: Any = None
    ) -> tuple[dict[str, Any], list[InstanceData]]:
        if not self._can_sample_first(batch_data_samples):
            return super().loss_and_predict(x, batch_data_samples, proposal_cfg)
        x, metas = list(map(channels_last, x)), [sample.metainfo for sample in batch_data_samples]
        losses = self._sparse_loss(x, batch_data_samples)
        with torch.no_grad():
            scores, deltas = self(x)
        return losses, self.predict_by_feat(scores, deltas, batch_img_metas=metas, cfg=proposal_cfg)

    def predict_by_feat(
        self,
        cls_scores: Maps,
        bbox_preds: Maps,
        score_factors: Maps | None = None,
        batch_img_metas: Any = None,
        cfg: Any = None,
        rescale: bool = False,
        with_nms: bool = True,
    ) -> list[InstanceData]:
        cfg = self.test_cfg if cfg is None else cfg
        if rescale or is_tracing() or not self._can_batch_proposals(cfg):
            return super().predict_by_feat(
                cls_scores, bbox_preds, score_factors, batch_img_metas, cfg, rescale, with_nms
            )
        with torch.no_grad():
            return self._proposals(cls_scores, bbox_preds, batch_img_metas, cfg)

    def _can_fuse(self) -> bool:
        layers = self.rpn_conv, self.rpn_cls, self.rpn_reg
        return (
            fast_mode() != 'never'
            and all(is_plain(layer, nn.Conv2d) for layer in layers)
            and targets.keeps_methods(self, RPNHead, 'forward_single')
        )

    def _has_plain_boxes(self) -> bool:
        return (
            type(self.prior_generator) is AnchorGenerator
            and not self.prior_generator.use_box_type
            and targets.is_plain_coder(self.bbox_coder)
            and self.use_sigmoid_cls
        )

    def _can_sample_first(self, data_samples: Sequence[Any]) -> bool:
        shortest = min(min(sample.img_shape[:2]) for sample in data_samples)
        return (
            self._can_fuse()
            and not (self._forward_pre_hooks or self._forward_hooks or self._backward_hooks)
            and self._has_plain_boxes()
            and targets.can_batch(self.assigner, self.sampler)
            and targets.are_plain_boxes([sample.gt_instances for sample in data_samples])
            and targets.keeps_methods(self, RPNHead, 'loss_by_feat', 'get_targets', 'get_anchors')
            and not (self.sampler.add_gt_as_proposals or self.reg_decoded_bbox)
            and type(self.loss_cls) is CrossEntropyLoss
            and self.loss_cls.ignore_index is None
            and type(self.loss_bbox) in (L1Loss, SmoothL1Loss)
            and self.loss_cls.reduction == self.loss_bbox.reduction == 'mean'
            # If no anchor fits in an image, let mmdet raise its error.
            and (self.train_cfg['allowed_border'] < 0 or self._anchors.fits(shortest))
        )

    def _can_batch_proposals(self, cfg: Mapping[str, Any]) -> bool:
        nms = {'type': 'nms', **(cfg.get('nms') or {})}
        bypassed = '_predict_by_feat_single', '_bbox_post_process'
        return (
            fast_mode() != 'never'
            and self._has_plain_boxes()
            and targets.keeps_methods(self, RPNHead, *bypassed)
            and nms.keys() == {'type', 'iou_threshold'}
            and nms['type'] == 'nms'
        )

    def _convs(self, x: Tensor) -> tuple[Pair, Pair]:
        """The hidden conv, and the two output convs as one, cast once for all levels."""
        dtype = compute_dtype(x)
        heads = self.rpn_cls, self.rpn_reg
        weight, bias = torch.cat([h.weight for h in heads]), torch.cat([h.bias for h in heads])
        hidden = self.rpn_conv.weight.to(dtype, memory_format=torch.channels_last)
        return (hidden, self.rpn_conv.bias.to(dtype)), (weight.to(dtype), bias.to(dtype))

    def _match_anchors(
        self, x: Maps, truth: targets.Truth, metas: Sequence[Any]
    ) -> tuple[Tensor, Tensor]:
        """The (K, 4) anchors and their (N, K) matches."""
        anchors, origins = self._anchors(x)
        inside = origins < targets.image_sizes(metas, anchors, 'pad_shape')[:, None]
        if (border := self.train_cfg['allowed_border']) >= 0:
            inside &= anchors[:, :2] >= -border
            inside &= anchors[:, 2:] < targets.image_sizes(metas, anchors)[:, None] + border
        usable = inside[..., 0] & inside[..., 1]
        return anchors, truth.match(self.assigner, anchors.expand(len(metas), -1, -1), usable)

    def _sparse_loss(self, x: Maps, data_samples: Sequence[Any]) -> dict[str, Tensor]:
        truth, kinds = targets.Truth(data_samples), self.num_base_priors
        anchors, matches = self._match_anchors(x, truth, [s.metainfo for s in data_samples])
        index, matches = targets.sample(self.sampler, matches)
        positive, taken = matches > BACKGROUND, matches != NEITHER
        # mmdet counts at least one positive and one negative anchor in each image.
        count = torch.stack([positive, matches == BACKGROUND]).sum(dim=2).clamp(min=1).sum()

        outputs = upcast(sparse_head(x, index // kinds, *self._convs(x[0])))
        channels = [[kind, *range(kinds + 4 * kind, kinds + 4 * kind + 4)] for kind in range(kinds)]
        outputs = outputs.gather(2, upload(channels, index.device)[index % kinds])
        scores, deltas = outputs.flatten(0, 1).split([1, 4], dim=1)

        priors = matched = anchors[index]
        if len(truth.boxes):
            before = upload([[start - 1] for start in truth.starts], index.device)
            matched = truth.boxes[(before + matches) * positive]
        wanted = box_ops.encode(priors, matched, self.bbox_coder.means, self.bbox_coder.stds)
        positive, weights = positive.view(-1, 1), taken.view(-1, 1)
        if self.train_cfg['pos_weight'] > 0:
            weights = torch.where(positive, self.train_cfg['pos_weight'], weights.to(scores))
        # Other anchors get their own prediction as the target, and so no loss. Passing a weight
        # instead would make mmdet check for a positive one, which syncs with the GPU.
        wanted = torch.where(positive, wanted.view(-1, 4), deltas.detach())
        return {
            'loss_rpn_cls': self.loss_cls(scores, positive.to(scores), weights, avg_factor=count),
            'loss_rpn_bbox': self.loss_bbox(deltas, wanted, avg_factor=count),
        }

    def _proposals(
        self, cls_scores: Maps, bbox_preds: Maps, metas: Sequence[Any], cfg: Mapping[str, Any]
    ) -> list[InstanceData]:
        scores = upcast(flatten_levels(cls_scores)).flatten(1).sigmoid()
        deltas = upcast(flatten_levels(bbox_preds)).view(*scores.shape, 4)
        most, first, best = cfg.get('nms_pre', -1), 0, []
        for level in scores.split([x[0].numel() for x in cls_scores], dim=1):
            order = level.argsort(dim=1, descending=True, stable=True)
            best.append(order[:, : most if most > 0 else None] + first)
            first += level.shape[1]
        index, coder = torch.cat(best, dim=1), self.bbox_coder

        anchors = self._anchors(cls_scores)[0][index]
        boxes = box_ops.decode(anchors, _take(deltas, index), coder.means, coder.stds)
        if coder.clip_border:
            boxes = box_ops.clip(boxes, targets.image_sizes(metas, boxes)[:, None])
        if (smallest := cfg.get('min_bbox_size', -1)) >= 0:
            usable = (box_ops.sides(boxes) > smallest).all(dim=2)
        else:
            usable = torch.ones_like(index, dtype=torch.bool)
        kept = grouped_nms(boxes, usable, [i.shape[1] for i in best], cfg['nms']['iou_threshold'])

        scores = torch.where(kept, scores.gather(1, index), -1)
        scores, order = scores.sort(dim=1, descending=True, stable=True)
        boxes, labels = _take(boxes, order), torch.zeros_like(order[0])
        # The length of each image's `survivors[:max_per_img]`, which is how mmdet cuts them.
        ends = [len(range(count)[: cfg['max_per_img']]) for count in kept.sum(dim=1).tolist()]
        return [
            InstanceData(bboxes=boxes[image, :end], scores=scores[image, :end], labels=labels[:end])
            for image, end in enumerate(ends)
        ]


def _take(boxes: Tensor, index: Tensor) -> Tensor:
    """The rows of (N, K, 4) `boxes` at (N, S) `index`."""
    return boxes.gather(1, index[..., None].expand(-1, -1, 4))
