"""mmengine can start ranks only on GPUs, and torch's SyncBatchNorm runs only there."""

import os
import subprocess
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from mmengine.model import MMDistributedDataParallel
from torch import Tensor, nn

from rdnet_mm.errors import UserError
from rdnet_mm.ops.dispatch import upcast


def start_ranks(launcher: str, timeout: float = 1800) -> None:
    """Join the job's process group over gloo."""
    if launcher == 'slurm':
        _adopt_slurm_environment()
    elif launcher != 'pytorch':
        raise UserError(f'--launcher {launcher} needs GPUs. On CPUs, use tools/dist_train.sh.')
    dist.init_process_group('gloo', timeout=timedelta(seconds=timeout))


def _adopt_slurm_environment() -> None:
    env = os.environ
    env.update(
        RANK=env['SLURM_PROCID'], WORLD_SIZE=env['SLURM_NTASKS'], LOCAL_RANK=env['SLURM_LOCALID']
    )
    env.setdefault('MASTER_PORT', '29500')
    if 'MASTER_ADDR' not in env:
        command = ['scontrol', 'show', 'hostname', env['SLURM_NODELIST']]
        env['MASTER_ADDR'] = subprocess.check_output(command, text=True).split()[0]


def wrap(model: nn.Module, **options: Any) -> nn.Module:
    """Wrap `model` for DDP on CPU ranks. `options` are `MMDistributedDataParallel`'s."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.SyncBatchNorm):
                setattr(parent, name, CpuSyncBatchNorm(child))
    return MMDistributedDataParallel(model, device_ids=None, **options)


class CpuSyncBatchNorm(nn.modules.batchnorm._BatchNorm):
    """Takes over a SyncBatchNorm's tensors, and computes what it would on GPUs."""

    def __init__(self, norm: nn.SyncBatchNorm) -> None:
        super().__init__(norm.num_features)
        vars(self).update(vars(norm))

    def _check_input_dim(self, x: Tensor) -> None:
        """Any (N, C, ...) will do."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        dims, shape = [0, *range(2, x.ndim)], [-1] + [1] * (x.ndim - 2)
        wide = upcast(x)
        totals = _Sum.apply(torch.cat([wide.sum(dims), wide.new_tensor([x[:, 0].numel()])]))
        count = float(totals[-1].detach())
        if count <= 1:
            raise ValueError('Expected more than 1 value per channel when training')
        mean = totals[:-1] / count
        centred = wide - mean.view(shape)
        variance = _Sum.apply(centred.square().sum(dims)) / count
        self._track(mean.detach(), variance.detach() * count / (count - 1))
        out = centred * (variance + self.eps).rsqrt().view(shape)
        if self.affine:
            out = out * self.weight.view(shape) + self.bias.view(shape)
        return out.to(x.dtype)

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        if self.track_running_stats:
            running = dict(self.named_buffers())
            seen = int(running['num_batches_tracked'].add_(1))
            momentum = 1 / seen if self.momentum is None else self.momentum
            running['running_mean'].lerp_(mean, momentum)
            running['running_var'].lerp_(variance, momentum)


class _Sum(torch.autograd.Function):
    """The sum over all ranks."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _Sum.apply(grad)
