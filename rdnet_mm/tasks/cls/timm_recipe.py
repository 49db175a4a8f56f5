"""What timm's training script does, and mmpretrain cannot: RDNet was trained with it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmengine.hooks import Hook
from mmengine.optim import _ParamScheduler
from mmengine.registry import HOOKS, PARAM_SCHEDULERS
from mmengine.runner import Runner
from mmpretrain.datasets import RandAugment, RandomResizedCrop
from mmpretrain.registry import TRANSFORMS

from rdnet_mm.models.wrapped import unwrapped

INTERPOLATIONS = ('bilinear', 'bicubic')


@PARAM_SCHEDULERS.register_module()
class WarmupCosineLR(_ParamScheduler):
    """A cosine over the whole run, whose start is replaced by a linear warm-up.

    After `LinearLR`, mmengine's cosine would begin at the full learning rate, and so run higher
    to the end. This sets the learning rate outright, so it cannot be chained with another.

    Args:
        warmup_end: The epoch, or with `by_epoch=False` the step, at which the cosine takes over.
        start_factor: The first learning rate, as a share of the optimizer's.
        eta_min_ratio: The share that the cosine reaches at `end`.
    """

    def __init__(
        self,
        optimizer: Any,
        warmup_end: int,
        start_factor: float,
        eta_min_ratio: float,
        **options: Any,
    ) -> None:
        self.warmup_end, self.start_factor = warmup_end, start_factor
        self.eta_min_ratio = eta_min_ratio
        super().__init__(optimizer, 'lr', **options)

    def _get_value(self) -> list[float]:
        step, warmup = self.last_step, self.warmup_end - self.begin
        if step < warmup:
            lowest, share = self.start_factor, step / warmup
        else:
            progress = step / (self.end - self.begin)
            lowest, share = self.eta_min_ratio, (1 + math.cos(math.pi * progress)) / 2
        return [base * (lowest + (1 - lowest) * share) for base in self.base_values]


@HOOKS.register_module()
class ScaleClassifierHook(Hook):
    """Multiplies `head.fc` by `scale` before the first step, after any weights have been loaded."""

    priority = 'HIGHEST'  # before a hook that copies the model

    def __init__(self, scale: float) -> None:
        self.scale = scale

    @torch.no_grad()
    def before_train(self, runner: Runner) -> None:
        # The message hub goes into checkpoints, one of which may be saved before the first step.
        if runner.iter or runner.message_hub.get_info('classifier_scaled'):
            return
        runner.message_hub.update_info('classifier_scaled', True)
        model = unwrapped(runner.model)
        for parameter in model.head.fc.parameters():
            parameter.mul_(self.scale)


@TRANSFORMS.register_module()
class TimmRandomResizedCrop(RandomResizedCrop):
    """`RandomResizedCrop`, which draws each image's interpolation from those given."""

    def __init__(self, interpolation: str | Sequence[str] = INTERPOLATIONS, **options: Any) -> None:
        self.choices = [interpolation] if isinstance(interpolation, str) else list(interpolation)
        super().__init__(**options)

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        self.interpolation = str(np.random.choice(self.choices))
        return super().transform(results)


@TRANSFORMS.register_module()
class TimmRandAugment(RandAugment):
    """`RandAugment`, in which each rotation, shear and shift is bilinear or bicubic at random."""

    policies: list[dict[str, Any]]

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.policies = [
            {**policy, 'interpolation': choice} if 'interpolation' in policy else policy
            for policy in self.policies
            for choice in INTERPOLATIONS
        ]
        self.transforms = list(map(TRANSFORMS.build, self.policies))
