"""Start LCFNet from timm's ResNet-D, so that it computes what the ResNet did."""

import re
from itertools import pairwise

import torch

from rdnet_mm.errors import UserError
from rdnet_mm.nn import Backbone
from rdnet_mm.weights.layouts import State

_STEM = {
    'conv1.0': 'stem.conv',
    'conv1.1': 'stem.norm',
    'conv1.3': 'stem.deep.0.conv',
    'conv1.4': 'stem.deep.0.norm',
    'conv1.6': 'stem.deep.1.conv',
    'bn1': 'stem.deep.1.norm',
}
_BLOCK = {
    'conv1': 'branch.reduce.conv',
    'bn1': 'branch.reduce.norm',
    'conv2': 'branch.mix.conv',
    'bn2': 'branch.mix.norm',
    'conv3': 'branch.expand.conv',
    'bn3': 'branch.expand.norm',
    'downsample.1': 'shortcut.project.conv',
    'downsample.2': 'shortcut.project.norm',
}


def is_resnet_d(state: State) -> bool:
    return 'conv1.6.weight' in state and 'layer1.0.conv3.weight' in state


def warm_start(backbone: Backbone, resnet: State, source: str) -> tuple[State, list[str]]:
    """Take the stem, then each stage for as long as the widths agree.

    Returns:
        The tensors to load, under our names, and notes that say where each part came from.
    """
    own = backbone.state_dict()
    state = _renamed(resnet, '', '', _STEM)
    notes = ['stem ← conv1, bn1']
    start = 0
    for layer, (first, end) in enumerate(pairwise(backbone.stage_bounds), start=1):
        found = (re.match(rf'layer{layer}\.(\d+)\.', key) for key in resnet)
        depth = len({match[1] for match in found if match})
        stage: State = {}
        for i in range(depth):
            stage |= _renamed(resnet, f'layer{layer}.{i}.', f'blocks.{first + i}.', _BLOCK)
        fits = all(key in own and own[key].shape == value.shape for key, value in stage.items())
        if not fits or not 0 < depth <= end - first:
            break
        for i in range(first, first + depth):
            _keep_gate_neutral(stage, own, f'blocks.{i}.branch.')
        notes.append(f'{_blocks(first, first + depth)} ← layer{layer}')
        if first + depth < end:
            for i in range(first + depth, end):
                stage |= _as_identity(own, f'blocks.{i}.')
            notes.append(f'{_blocks(first + depth, end)} new, as identities')
        state, start = state | stage, end
    if start == 0:
        raise UserError(
            f'{source} is a ResNet-D, but its first stage does not fit {backbone.title}. The warm '
            'start needs the stem and first stage of LCFNet-S. Or pass `--pretrained none`.'
        )
    if any('.se.' in key for key in own):
        notes.append('the SE of these blocks is new, and starts with no effect')
    if start < len(backbone.blocks):
        notes.append(f'{_blocks(start, len(backbone.blocks))} random')
        fresh = tuple(f'blocks.{i}.' for i in range(start, len(backbone.blocks)))
        state |= {key: value for key, value in own.items() if key.startswith(fresh)}
    return state, notes


def _renamed(resnet: State, old: str, new: str, names: dict[str, str]) -> State:
    """Rename the tensors under `old`. Unknown ones in a block keep their names, so won't fit."""
    state = {}
    for key, value in resnet.items():
        module, _, leaf = key.removeprefix(old).rpartition('.')
        if key.startswith(old) and (old or module in names):
            state[f'{new}{names.get(module, module)}.{leaf}'] = value
    return state


def _keep_gate_neutral(state: State, own: State, branch: str) -> None:
    """Initialise SE's gate to a constant 0.5, and double the next conv's weight to cancel it."""
    gate = {key: value for key, value in own.items() if key.startswith(f'{branch}se.')}
    for key, value in gate.items():
        state[key] = torch.zeros_like(value) if '.excite.' in key else value
    if gate and (key := f'{branch}expand.conv.weight') in state:
        state[key] = state[key] * 2


def _as_identity(own: State, block: str) -> State:
    """A block's tensors with its branch's last norm set to zero, so that it adds nothing."""
    state = {key: value for key, value in own.items() if key.startswith(block)}
    last_norm = [key for key in state if key.endswith(('expand.norm.weight', 'expand.norm.bias'))]
    return state | {key: torch.zeros_like(state[key]) for key in last_norm}


def _blocks(first: int, end: int) -> str:
    return f'blocks.{first}' + (f'–{end - 1}' if end - first > 1 else '')
