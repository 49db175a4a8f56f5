"""One optimizer wrapper for every device: mixed precision, and steps made of micro-batches."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from mmengine.device import get_device
from mmengine.optim import OptimWrapper
from mmengine.registry import OPTIM_WRAPPERS
from torch import Tensor, nn

from rdnet_mm.cfg.walk import type_name
from rdnet_mm.engine.optim.fused_layouts import match_layouts
from rdnet_mm.errors import UserError
from rdnet_mm.ops.dispatch import training_dtype

DTYPES = ('auto', 'float32', 'bfloat16', 'float16')


@OPTIM_WRAPPERS.register_module()
class AutoAmpOptimWrapper(OptimWrapper):
    """`AmpOptimWrapper` that also runs on a CPU.

    Args:
        dtype: 'auto' is bfloat16 on a GPU that has it, float16 on an older one, and float32 on
            a CPU. The others mean what they say, but float16 needs a GPU.
        loss_scale: For float16: 'dynamic', a fixed scale, or `GradScaler`'s arguments.
    """

    def __init__(
        self,
        dtype: str = 'auto',
        loss_scale: str | float | Mapping[str, Any] = 'dynamic',
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.device_type = get_device()
        self.dtype = resolve_dtype(dtype, self.device_type)
        self.fixed_scale = float(loss_scale) if isinstance(loss_scale, int | float) else None
        self.scaler = None
        if self.dtype == torch.float16:
            settings = dict(loss_scale) if isinstance(loss_scale, Mapping) else {}
            if self.fixed_scale:
                settings['init_scale'] = self.fixed_scale
            self.scaler = torch.cuda.amp.GradScaler(**settings)
        self._weight, self._last, self._inside = 1.0, True, False
        self._clipped = False
        match_layouts(self.optimizer)

    @contextmanager
    def micro_batch(self, weight: float, last: bool) -> Iterator[None]:
        """Scale losses by `weight`, and sync gradients only if `last`. The caller steps."""
        self._weight, self._last, self._inside = weight, last, True
        try:
            yield
        finally:
            self._weight, self._last, self._inside = 1.0, True, False

    def should_sync(self) -> bool:
        return self._last and super().should_sync()

    def should_update(self) -> bool:
        return not self._inside and super().should_update()

    def scale_loss(self, loss: Tensor) -> Tensor:
        scaled = super().scale_loss(loss) if self._accumulative_counts > 1 else loss
        return scaled if self._weight == 1 else scaled * self._weight

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        mixed = self.dtype != torch.float32
        precision = torch.autocast(self.device_type, self.dtype) if mixed else nullcontext()
        with super().optim_context(model), precision:
            yield

    def backward(self, loss: Tensor, **options: Any) -> None:
        super().backward(self.scaler.scale(loss) if self.scaler else loss, **options)

    def may_overflow(self) -> Tensor | bool:
        """Whether the loss scaler can still lower its scale. It needs no sync with the GPU."""
        scale = self.scaler._scale if self.scaler and not self.fixed_scale else None
        return scale is not None and (scale > 1).all()

    def clip(self) -> dict[str, Tensor]:
        """Clip the gradients ahead of `step`, and return their norm for the log.

        mmengine would sync with the GPU to read the norm. Our loop reads it with the losses.
        """
        if not self.clip_grad_kwargs or self._clipped:
            return {}
        self._clipped = True
        if self.scaler:
            self.scaler.unscale_(self.optimizer)
        groups = self.optimizer.param_groups
        parameters = [p for group in groups for p in group['params'] if p.grad is not None]
        norm = self.clip_func(parameters, **self.clip_grad_kwargs) if parameters else None
        return {} if norm is None else {self.grad_name: norm}

    def step(self, **options: Any) -> None:
        for name, norm in self.clip().items():
            self.message_hub.update_scalar(f'train/{name}', norm)
        self._clipped = False
        if self.scaler:
            self.scaler.step(self.optimizer, **options)
            self.scaler.update(self.fixed_scale)
        else:
            self.optimizer.step(**options)

    def discard(self) -> None:
        """Drop the gradients in place of a step."""
        if self._clipped and self.scaler:  # GradScaler allows only one unscale between updates
            self.scaler.update(self.scaler.get_scale())
        self._clipped = False
        self.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        return state | {'loss_scaler': self.scaler.state_dict()} if self.scaler else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        scaler_state = state.pop('loss_scaler', None)
        if self.scaler and scaler_state:
            self.scaler.load_state_dict(scaler_state)
        super().load_state_dict(state)


def resolve_dtype(name: str, device_type: str) -> torch.dtype:
    if name not in DTYPES:
        raise UserError(f'optim_wrapper.dtype={name!r} must be one of {", ".join(DTYPES)}.')
    if device_type != 'cuda':
        return torch.bfloat16 if name == 'bfloat16' else torch.float32
    return training_dtype(device_type) if name == 'auto' else getattr(torch, name)


def cpu_has_bfloat16() -> bool:
    """Whether the CPU has bfloat16 instructions. torch also says yes where it emulates them."""
    info = Path('/proc/cpuinfo')
    flags = set(info.read_text().split()) if info.exists() else set()
    native = not flags.isdisjoint(('avx512_bf16', 'amx_bf16', 'bf16'))
    return native and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def portable(cfg: Mapping[str, Any]) -> dict[str, Any]:
    """Rewrite the config of a stock optimizer wrapper as ours, at the same precision."""
    stock_dtype = {'OptimWrapper': 'float32', 'AmpOptimWrapper': cfg.get('dtype') or 'float16'}
    kind = type_name(cfg) or 'OptimWrapper'
    if kind not in stock_dtype or get_device() not in ('cpu', 'cuda'):
        return dict(cfg)
    return {**cfg, 'type': 'AutoAmpOptimWrapper', 'dtype': stock_dtype[kind]}
