"""Layer-wise learning-rate decay, for any backbone that has `get_layer_depth`."""

from collections.abc import Callable
from typing import Any

import torch
from mmengine.optim import DefaultOptimWrapperConstructor
from mmengine.registry import OPTIM_WRAPPER_CONSTRUCTORS
from torch import nn

from rdnet_mm.engine.optim.fused_layouts import match_layouts
from rdnet_mm.errors import UserError

#: The exponent of `decay_rate`, from a parameter's depth and the depth of the head.
RULES: dict[str, Callable[[int, int], int]] = {
    'textbook': lambda depth, head: head - depth,
    # The rule that trained the released weights: it counts down from 8 whatever the network's
    # depth, and gives -2 to everything after the blocks.
    'rdnet_release': lambda depth, head: -2 if depth == head else 8 - depth,
}


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class LayerDecayConstructor(DefaultOptimWrapperConstructor):
    """Scales each parameter's learning rate by its depth, with no weight decay for 1-D ones.

    `paramwise_cfg` takes `decay_rate` (default 1, no layer decay); `rule`, a key of `RULES`; and
    `custom_keys`, whose `lr_mult` and `decay_mult` apply on top as they do in mmengine.
    """

    optimizer_cfg: dict[str, Any]

    def __init__(self, optim_wrapper_cfg: dict, paramwise_cfg: dict | None = None) -> None:
        settings = {'decay_rate': 1.0, 'rule': 'textbook', **(paramwise_cfg or {})}
        if unknown := sorted(settings.keys() - {'decay_rate', 'rule', 'custom_keys'}):
            raise UserError(
                f'LayerDecayConstructor would ignore paramwise_cfg.{unknown[0]}. It takes '
                '`decay_rate`, `rule` and `custom_keys`. `_delete_=True` drops inherited keys.'
            )
        if settings['rule'] not in RULES:
            raise UserError(f'paramwise_cfg.rule={settings["rule"]!r} must be in {list(RULES)}.')
        super().__init__(optim_wrapper_cfg, settings)

    def __call__(self, model: nn.Module) -> Any:
        # Fused AdamW updates a whole group in one kernel. On a CPU it needs torch 2.4.
        available = next(model.parameters()).is_cuda or torch.__version__ >= '2.4'
        is_adamw = self.optimizer_cfg['type'] == 'AdamW'
        if available and is_adamw and 'foreach' not in self.optimizer_cfg:
            self.optimizer_cfg = {'fused': True, **self.optimizer_cfg}
        wrapper = super().__call__(model)
        match_layouts(wrapper.optimizer)
        return wrapper

    def add_params(self, params: list[dict[str, Any]], module: nn.Module) -> None:
        custom = self.paramwise_cfg.get('custom_keys', {})
        longest_first = sorted(sorted(custom), key=len, reverse=True)
        groups: dict[tuple[float, float], list[nn.Parameter]] = {}
        for name, parameter in module.named_parameters():
            if parameter.requires_grad:
                extra: Any = next((custom[key] for key in longest_first if key in name), {})
                lr = self._lr_scale(module, name) * extra.get('lr_mult', 1)
                decay = extra.get('decay_mult', 1) if parameter.ndim > 1 else 0.0
                groups.setdefault((lr, decay), []).append(parameter)
        for (lr, decay), members in groups.items():
            group = {'params': members, 'lr': self.base_lr * lr}
            if decay != 1:  # `base_wd` is None if the optimizer states no weight decay
                group['weight_decay'] = decay * self.base_wd if decay else decay
            params.append(group)

    def _lr_scale(self, model: Any, name: str) -> float:
        rate = self.paramwise_cfg['decay_rate']
        if rate == 1:
            return 1.0
        if not hasattr(model.backbone, 'get_layer_depth'):
            raise UserError(
                f'Layer decay needs `get_layer_depth`, which {type(model.backbone).__name__} '
                'lacks. Set optim_wrapper.paramwise_cfg.decay_rate=1.'
            )
        depth, count = model.backbone.get_layer_depth(name, 'backbone.')
        return rate ** RULES[self.paramwise_cfg['rule']](depth, count - 1)
