"""Keep a step that is not finite away from the weights and from BatchNorm's statistics."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmengine.dist import all_gather_object, all_reduce
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from rdnet_mm.errors import UserError, some

#: This many bad steps in a row end the run.
PATIENCE = 10


class StepGuard:
    def __init__(self, model: nn.Module) -> None:
        norms = (module for module in model.modules() if isinstance(module, _NormBase))
        buffers = [buffer for norm in norms for buffer in norm.buffers(recurse=False)]
        self.statistics = [buffer for buffer in buffers if buffer.is_floating_point()]
        self.counters = [buffer for buffer in buffers if not buffer.is_floating_point()]
        self.parameters = list(model.parameters())
        self.streak = 0

    def before_step(self) -> None:
        self.before = [_flat(group) for group in (self.statistics, self.counters)]

    def read(
        self, logs: Mapping[str, Any], requests: Sequence[int], may_overflow: Tensor | bool
    ) -> tuple[dict[str, float], bool, list[int]]:
        """Fetch the step's figures from the device, in the one transfer that the log needs anyway.

        Args:
            requests: What this rank asks of all the ranks.
            may_overflow: A loss scaler will answer an overflow of the gradients by itself.

        Returns:
            `logs` as floats, whether any rank's step is bad, and the highest of each request.
        """
        device = self.parameters[0].device
        values = [torch.as_tensor(v).detach().to(device, non_blocking=True) for v in logs.values()]
        checked = [value for name, value in zip(logs, values, strict=True) if 'loss' in name]
        bad = ~_flat([*checked, *self.statistics]).isfinite().all()
        gradients = [p.grad for p in self.parameters if p.grad is not None]
        if gradients and may_overflow is not True:
            bad = bad | ~(_flat(torch._foreach_norm(gradients)).isfinite().all() | may_overflow)
        flags = _flat([bad.float(), torch.tensor(requests).to(device, non_blocking=True)])
        all_reduce(flags, op='max')
        fetched = _flat([*values, flags]).tolist()
        is_bad, *agreed = map(int, fetched[len(values) :])
        self.streak = self.streak + 1 if is_bad else 0
        return dict(zip(logs, fetched, strict=False)), bool(is_bad), agreed

    def undo(self, step: int, batch: Any, logs: Mapping[str, float]) -> str:
        """Put the statistics back, and describe the step. Every rank must call this."""
        for group, before in zip((self.statistics, self.counters), self.before, strict=True):
            for buffer, old in zip(group, before.split([b.numel() for b in group]), strict=False):
                buffer.copy_(old.view_as(buffer))
        samples = batch.get('data_samples') if isinstance(batch, Mapping) else None
        own = [
            str(s.get('img_path', s.get('sample_idx'))) for s in samples or () if hasattr(s, 'get')
        ]
        ranks = all_gather_object((logs.get('loss'), own))
        losses = ', '.join(f'{loss:.4g}' for loss, _ in ranks if loss is not None)
        images = some([image for _, names in ranks for image in names], limit=64)
        report = f'Step {step} was skipped: its loss ({losses}), gradients or statistics were not '
        report += f'finite. Its images: {images}'
        if self.streak >= PATIENCE:
            raise UserError(
                f'{report}\nThat makes {PATIENCE} in a row, so the run has stopped. None reached a '
                'checkpoint. Resume with a lower `optim_wrapper.optimizer.lr`, or with `--no-amp`.'
            )
        return report


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors]) if tensors else torch.empty(0)
