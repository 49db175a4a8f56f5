"""Try a config's model before it is written, with no download."""

from copy import deepcopy

import torch
from mmengine.config import Config
from mmengine.registry import DefaultScope

from rdnet_mm.cfg.walk import drop_pretrained, nodes
from rdnet_mm.engine.build import class_count, model_of
from rdnet_mm.errors import refusing
from rdnet_mm.tasks import task_of


def without_downloads(cfg: Config) -> Config:
    """A copy that builds offline. Some models fetch a teacher's weights as they are constructed."""
    cfg = deepcopy(cfg)
    for node in nodes(cfg.model):
        drop_pretrained(node)
        node.update({k: None for k, v in node.items() if isinstance(v, str) and '://' in v})
    return cfg


def prove(cfg: Config) -> None:
    """Build the config's model and run an image through it, or raise with the reason."""
    task, channels = task_of(cfg), cfg.model.get('backbone', {}).get('in_channels', 3)
    shape = task.recipe.trial_size, task.recipe.trial_size
    with DefaultScope.overwrite_default_scope(cfg.default_scope), torch.no_grad():
        with refusing('the result does not build'):
            model = model_of(without_downloads(cfg))
        with refusing('the result does not run'):
            if try_training := task.recipe.try_training:
                try_training(model, task.random_batch(2, shape, class_count(cfg), channels))
            model.eval()
            model.test_step(task.random_batch(1, shape, class_count(cfg), channels))
