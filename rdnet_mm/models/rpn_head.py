"""mmdet's RPNHead with the same parameters and results, for less work."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmdet.models.dense_heads import RPNHead
from mmdet.models.task_modules import RandomSampler
from mmdet.registry import MODELS
from torch import Tensor, nn

from rdnet_mm.ops.dispatch import is_tracing, widen
from rdnet_mm.ops.sparse_head import sparse_head, sparse_head_reference


@MODELS.register_module()
class SparseRPNHead(RPNHead):
    """Only the sampled anchors have a loss, so only their positions are back-propagated."""

    #: Inside a loss, the most anchors of an image that it can touch.
    _sampled: int | None = None

    def loss(self, *args: Any, **options: Any) -> Any:
        with self._sampling():
            return super().loss(*args, **options)

    def loss_and_predict(self, *args: Any, **options: Any) -> Any:
        with self._sampling():
            return super().loss_and_predict(*args, **options)

    @contextmanager
    def _sampling(self) -> Iterator[None]:
        self._sampled = self.sampler.num if isinstance(self.sampler, RandomSampler) else None
        try:
            yield
        finally:
            self._sampled = None

    def forward_single(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if type(self.rpn_conv) is not nn.Conv2d or is_tracing():
            return super().forward_single(x)
        hidden: Any = self.rpn_conv.weight, self.rpn_conv.bias
        heads = self.rpn_cls, self.rpn_reg
        output = torch.cat([h.weight for h in heads]), torch.cat([h.bias for h in heads])
        if self._sampled:
            out = sparse_head(x, hidden, output, most=len(x) * self._sampled)
        else:
            out = sparse_head_reference(x, hidden, output)
        # The proposals take the dtype of these.
        scores, deltas = widen(out).split([head.out_channels for head in heads], dim=1)
        return scores.contiguous(), deltas.contiguous()
