"""The conventions that every backbone follows: outputs, freezing, checkpointing and depth."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import accumulate, chain

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

from rdnet_mm.errors import UserError
from rdnet_mm.nn.layers import channels_last


class Backbone(nn.Module):
    """A stem, then stages of blocks. Stages past the last output are dropped.

    Args:
        channels, strides: The channels and the stride of each stage's output.
        out_indices: The stages to return, in rising order. Negative ones count from the end.
        frozen_stages: -1 trains everything, 0 freezes the stem, n also the first n stages.
        norm_eval: Keep BatchNorm's statistics fixed in training.
        with_cp: Use activation checkpointing for the stem and each block, to save memory.

    Attributes:
        out_channels, out_strides: The channels and strides of the stages in `out_indices`.
    """

    #: The network's name in messages, such as "RDNet-T".
    title: str

    def __init__(
        self,
        stem: nn.Module,
        stages: Sequence[Sequence[nn.Module]],
        channels: Sequence[int],
        strides: Sequence[int],
        out_indices: int | Sequence[int],
        frozen_stages: int,
        norm_eval: bool,
        with_cp: bool,
    ) -> None:
        super().__init__()
        if not -1 <= frozen_stages <= len(stages):
            raise UserError(f'frozen_stages={frozen_stages} must be from -1 to {len(stages)}.')
        self.out_indices = resolve_indices(out_indices, len(stages))
        self.out_channels = tuple(channels[i] for i in self.out_indices)
        self.out_strides = tuple(strides[i] for i in self.out_indices)
        self.frozen_stages = frozen_stages
        self.norm_eval = norm_eval
        self.with_cp = with_cp
        #: Stage i of the whole architecture is `blocks[stage_bounds[i]:stage_bounds[i + 1]]`.
        self.stage_bounds = (0, *accumulate(map(len, stages)))
        self.stem = stem
        self.blocks = nn.ModuleList(chain.from_iterable(stages[: self.out_indices[-1] + 1]))
        for module in self._frozen():
            module.requires_grad_(False)
        self.train()

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        """Map (N, C, H, W) images to one contiguous tensor for each of `out_indices`."""
        stage_ending_at = {self.stage_bounds[i + 1]: i for i in self.out_indices}
        recompute = self.with_cp and torch.is_grad_enabled()
        x, outputs = channels_last(x), []
        for end, block in enumerate([self.stem, *self.blocks]):
            x = _checkpointed(block, x) if recompute else block(x)
            if end in stage_ending_at:
                # mmcv's compiled ops read any layout as contiguous, and return wrong values.
                outputs.append(self.finish(stage_ending_at[end], x).contiguous())
        return tuple(outputs)

    def finish(self, stage: int, x: Tensor) -> Tensor:
        """Turn a stage's features into its output."""
        return x

    def train(self, mode: bool = True) -> 'Backbone':
        super().train(mode)
        for module in self._frozen():
            module.eval()
        if self.norm_eval:
            for norm in batch_norms(self):
                norm.eval()
        return self

    def get_layer_depth(self, param_name: str, prefix: str = '') -> tuple[int, int]:
        """Return a parameter's depth and the number of depths, for layer-wise decay.

        The stem is at 0 and block i at i + 1. Output norms and whatever lies outside `prefix`
        are deepest.
        """
        count = len(self.blocks) + 2
        match = re.match(rf'{re.escape(prefix)}(?:stem|blocks\.(\d+))\.', param_name)
        if match is None:
            return count - 1, count
        return (0 if match[1] is None else int(match[1]) + 1), count

    def _frozen(self) -> list[nn.Module]:
        if self.frozen_stages < 0:
            return []
        return [self.stem, *list(self.blocks)[: self.stage_bounds[self.frozen_stages]]]


def stage_strides(output_stride: int) -> list[int]:
    """The strides of the four stages, such as [4, 8, 16, 16] for an `output_stride` of 16."""
    if output_stride not in (8, 16, 32):
        raise UserError(f'output_stride={output_stride} must be 8, 16 or 32.')
    return [min(stride, output_stride) for stride in (4, 8, 16, 32)]


def drop_path_rates(rate: float, count: int) -> Iterator[float]:
    """Drop path rates for `count` layers, rising linearly from 0 to `rate`."""
    if not 0 <= rate < 1:
        raise UserError(f'drop_path_rate={rate} must be at least 0 and below 1.')
    return (rate * i / max(count - 1, 1) for i in range(count))


def resolve_indices(out_indices: int | Sequence[int], count: int) -> tuple[int, ...]:
    """`out_indices` as a tuple of indices from 0, among `count` stages."""
    given = [out_indices] if isinstance(out_indices, int) else out_indices
    indices = [i + count if i < 0 else i for i in given]
    if not indices or indices != [i for i in range(count) if i in indices]:
        raise UserError(
            f'out_indices={out_indices} must be distinct, in rising order and below {count}.'
        )
    return tuple(indices)


def batch_norms(module: nn.Module) -> list[_BatchNorm]:
    return [m for m in module.modules() if isinstance(m, _BatchNorm)]


def _checkpointed(block: nn.Module, x: Tensor) -> Tensor:
    # The re-entrant form breaks under DDP, and drops the gradients behind a frozen stage.
    if norms := batch_norms(block):
        return checkpoint(
            block, x, use_reentrant=False, context_fn=lambda: (nullcontext(), _scratch_stats(norms))
        )
    return checkpoint(block, x, use_reentrant=False)


@contextmanager
def _scratch_stats(norms: Sequence[nn.Module]) -> Iterator[None]:
    """Give `norms` temporary running statistics, so that recomputing does not update them twice."""
    real = [(norm, name, buffer) for norm in norms for name, buffer in norm.named_buffers()]
    for norm, name, buffer in real:
        setattr(norm, name, buffer.clone())
    try:
        yield
    finally:
        for norm, name, buffer in real:
            setattr(norm, name, buffer)
