"""Reset the class layers of a checkpoint that has as many classes as the data, but other ones."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from mmengine.config import Config
from mmengine.runner import Runner

from rdnet_mm.cfg.walk import nodes
from rdnet_mm.data.randomness import generators_restored
from rdnet_mm.engine.build import model_of
from rdnet_mm.engine.checkpoints.class_order import other_classes
from rdnet_mm.errors import refusing, some
from rdnet_mm.models.wrapped import unwrapped
from rdnet_mm.weights.layouts import State, state_of
from rdnet_mm.weights.loading import misshapen


def without_stale_classes(runner: Runner, checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """`checkpoint`, with the model's own new class layers if its classes are not the data's.

    Layers of another size are left to the loader, which resets them too.
    """
    dataset = runner.train_dataloader.dataset
    names = other_classes(runner.cfg, checkpoint, getattr(dataset, 'metainfo', {}).get('classes'))
    state, own = state_of(checkpoint), unwrapped(runner.model).state_dict()
    if not names or misshapen(state, own):
        return dict(checkpoint)
    keys = [key for key in _class_keys(runner.cfg, own) if key in state]
    state.update({key: own[key] for key in keys})
    layers = sorted({key.rpartition('.')[0] for key in keys})
    runner.logger.info(
        f"The checkpoint's classes ({some(names, 8)}) are not those of the data in the same order, "
        f'so {some(layers, 8)} start(s) afresh.'
    )
    # `state_dict` holds the averaged weights of a run with an EMA.
    return {k: v for k, v in checkpoint.items() if k != 'ema_state_dict'} | {'state_dict': state}


def _class_keys(cfg: Config, own: State) -> list[str]:
    """The keys whose shapes would change with one more class."""
    cfg = deepcopy(cfg)
    for node in nodes(cfg.model):
        for key in node.keys() & {'num_classes', 'num_things_classes'}:
            node[key] = node[key] and node[key] + 1
        if 'num_classes' in node and node.get('out_channels'):  # a binary head may have one logit
            node['out_channels'] = node['num_classes']
    with refusing('Cannot find the class layers to reset'), generators_restored(gpu=False):
        return list(misshapen(model_of(cfg).state_dict(), own))
