"""Detect NaN or inf in a step before it reaches the weights, and undo its BatchNorm updates."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmengine.dist import all_gather_object, all_reduce, is_distributed
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from rdnet_mm.errors import UserError, some

#: This many bad steps in a row end the run.
PATIENCE = 10


class Diverged(UserError):
    """The run has stopped after `PATIENCE` bad steps in a row."""


class StepGuard:
    def __init__(self, model: nn.Module) -> None:
        self.norms = [module for module in model.modules() if isinstance(module, _NormBase)]
        self.parameters = list(model.parameters())
        self.statistics: list[Tensor] = []
        self.streak = 0

    def before_step(self) -> None:
        # Hooks freeze norms and replace their buffers, so look again at each step.
        norms = (norm for norm in self.norms if norm.training)
        buffers = [b for norm in norms for b in norm._buffers.values() if b is not None]
        self.statistics = [buffer for buffer in buffers if buffer.is_floating_point()]
        counters = [buffer for buffer in buffers if not buffer.is_floating_point()]
        self.before = [(group, _flat(group)) for group in (self.statistics, counters) if group]

    def read(
        self, logs: Mapping[str, Any], requests: Sequence[int], may_overflow: Tensor | bool
    ) -> tuple[dict[str, float], bool, list[int]]:
        """Check the losses, gradients and BatchNorm statistics for NaN and inf.

        The verdict is copied from the GPU together with the logged losses, so the check adds no
        synchronisation.

        Args:
            requests: Integers to agree on across the ranks, such as the number of a stop signal.
            may_overflow: Whether to leave overflowed gradients to the float16 loss scaler.

        Returns:
            `logs` as floats, whether any rank's step is bad, and each request's maximum over ranks.
        """
        device = self.parameters[0].device
        values = [torch.as_tensor(v).detach().to(device, non_blocking=True) for v in logs.values()]
        checked = [value for name, value in zip(logs, values, strict=True) if 'loss' in name]
        gradients = [p.grad for p in self.parameters if p.grad is not None]
        norms = torch._foreach_norm(gradients) if gradients and may_overflow is not True else ()
        if norms and isinstance(may_overflow, Tensor):
            norms = (_flat(norms).masked_fill(may_overflow, 0),)
        checked += [*self.statistics, *norms]
        # Zero times anything finite is zero, so this is either 0 or NaN.
        flags = [_flat(checked).mul(0).sum()] if checked else [torch.zeros((), device=device)]
        if is_distributed():
            asked = torch.tensor(requests).to(device, non_blocking=True)
            flags = [_flat([flags[0].nan_to_num(1), asked])]
            all_reduce(flags[0], op='max')
        fetched = _flat([*values, *flags]).tolist()
        bad, *agreed = fetched[len(values) :]
        self.streak = self.streak + 1 if bad else 0
        return dict(zip(logs, fetched, strict=False)), bool(bad), [*map(int, agreed or requests)]

    def restore(self) -> None:
        """Put the statistics back as they were before the step."""
        for group, before in self.before:
            for buffer, old in zip(group, before.split([b.numel() for b in group]), strict=True):
                buffer.copy_(old.view_as(buffer))

    def report(self, step: int, batch: Any, logs: Mapping[str, float]) -> str:
        """Describe a bad step. Every rank must call this."""
        samples = batch.get('data_samples') if isinstance(batch, Mapping) else None
        named = (sample for sample in samples or () if hasattr(sample, 'get'))
        own = [str(sample.get('img_path', sample.get('sample_idx'))) for sample in named]
        ranks = all_gather_object((logs.get('loss'), own))
        losses = ', '.join(f'{loss:.4g}' for loss, _ in ranks if loss is not None)
        images = some([image for _, names in ranks for image in names], limit=64)
        report = f'Step {step} was skipped: its loss ({losses}), gradients or statistics were not '
        report += f'finite. Its images: {images}'
        if self.streak >= PATIENCE:
            raise Diverged(
                f'{report}\nThat makes {PATIENCE} in a row, so the run has stopped. None of them '
                'affected a checkpoint. Resume with a lower `optim_wrapper.optimizer.lr`, or with '
                '`--no-amp`.'
            )
        return report


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])
