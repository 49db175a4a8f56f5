"""Read checkpoints, and load whole models from them strictly."""

from collections.abc import Mapping
from copy import copy
from pathlib import Path
from typing import Any

from mmengine.model import BaseTTAModel
from mmengine.runner import CheckpointLoader, Runner
from torch import nn

from rdnet_mm.compat.checkpoints import load_from_rdnet_mm
from rdnet_mm.engine.checkpoints.class_order import match_classes
from rdnet_mm.engine.checkpoints.work_dir import progress
from rdnet_mm.errors import UserError, some
from rdnet_mm.models.wrapped import unwrapped
from rdnet_mm.nn import Backbone
from rdnet_mm.weights.layouts import State, state_of
from rdnet_mm.weights.loading import describe_misfit, misshapen
from rdnet_mm.weights.sources import REMOTE

#: The version of what checkpoints and exported files hold. Every later release opens this one.
FORMAT = 2


def read(source: str) -> dict[str, Any]:
    if '://' in source and not source.startswith(REMOTE):  # open-mmlab://, s3:// and the like
        return CheckpointLoader.load_checkpoint(source, map_location='cpu')
    checkpoint = load_from_rdnet_mm(source)
    check_format(checkpoint.get('meta', {}), source)
    return checkpoint


def check_format(meta: Mapping[str, Any], source: str) -> None:
    if meta.get('format_version', FORMAT) > FORMAT:
        raise UserError(
            f'{source} was written by rdnet-mm {meta.get("rdnet_mm_version")}, in a newer format '
            'than this version reads. Upgrade rdnet-mm.'
        )


def load_into_runner(
    runner: Runner, checkpoint: dict[str, Any], source: str, fine_tuning: bool = False
) -> None:
    """Load the runner's model strictly. Only fine-tuning may change the number of classes."""
    model = unwrapped(runner.model)
    if isinstance(model, BaseTTAModel):
        model = model.module
    # Hooks expect the weights under `state_dict`, wherever the file has them.
    checkpoint = {**checkpoint, 'state_dict': state_of(checkpoint)}
    if fine_tuning and misshapen(checkpoint['state_dict'], model.state_dict()):
        checkpoint.pop('ema_state_dict', None)  # `state_dict` holds the averaged weights
    runner.call_hook('after_load_checkpoint', checkpoint=checkpoint)
    runner.logger.info(load_model(model, state_of(checkpoint), source, fine_tuning))
    runner._has_loaded = True  # or mmengine would load `load_from` over these weights
    if not fine_tuning:
        match_classes(runner, checkpoint, source)


def best_beside(last: Path) -> list[Path]:
    """The checkpoints that a run kept as its best, unless they are from the same step as `last`."""
    found = sorted(last.parent.glob('best_*.pth'))
    return [best for best in found if progress(best)[1] != progress(last)[1]]


def load_model(model: nn.Module, state: State, source: str, new_classes: bool = False) -> str:
    """Load all of `model` from `state`, or raise. Returns a line for the log.

    Args:
        new_classes: Leave as they are the output layers that differ only in their class count.
    """
    own = model.state_dict()
    wrong = misshapen(state, own)
    reset = _class_layers(wrong, state, own) if new_classes else set()
    kept = copy(state)
    # Our backbones report wrong shapes themselves, and say which variant the file holds.
    checks_itself = isinstance(getattr(model, 'backbone', None), Backbone)
    for key in wrong:
        if not (checks_itself and key.startswith('backbone.')):
            del kept[key]
    missing, unused = model.load_state_dict(kept, strict=False)
    missing = [key for key in missing if key not in wrong]
    wrong = {key: text for key, text in wrong.items() if key not in reset}
    if problems := describe_misfit(missing, wrong, unused):
        raise UserError(
            f'{source} does not fit the model that the config builds.\n{problems}\n'
            'Use the config that it was trained with. To train from its backbone alone, give it '
            'as `--pretrained`.'
        )
    report = f'Loaded the whole model from {source}'
    if reset:
        layers = sorted({key.rpartition('.')[0] for key in reset})
        report += f', but reset {some(layers, 8)} for the new number of classes'
    return report


def _class_layers(wrong: Mapping[str, str], state: State, own: State) -> set[str]:
    """The keys in `wrong` that belong to class layers, which differ only in their outputs.

    A hidden layer of another width would also change the next layer's inputs, so gives none.
    """
    only_outputs = all(state[key].shape[1:] == own[key].shape[1:] for key in wrong)
    return {key for key in wrong if only_outputs and not key.startswith(('backbone.', 'neck.'))}
