"""The forward pass that papers measure."""

from collections.abc import Callable
from typing import Any

from mmengine.config import Config

from rdnet_mm.engine.build import class_count
from rdnet_mm.tasks import task_of


def forward_pass(cfg: Config, model: Any, shape: tuple[int, int]) -> Callable[[], Any]:
    """One image through the network, without post-processing.

    A segmentor runs on the whole image, with no auxiliary head. A two-stage detector runs its box
    heads on all of its proposals, and its mask heads on 100.
    """
    task = task_of(cfg)
    channels = cfg.model.get('backbone', {}).get('in_channels', 3)
    batch = task.random_batch(1, shape, class_count(cfg), channels)
    data = model.eval().data_preprocessor(batch)
    model.requires_grad_(False)
    return lambda: task.forward(model, data)
