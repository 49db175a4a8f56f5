"""Rename the keys of other projects' RDNet files to ours."""

import re
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import Tensor

State = dict[str, Tensor]

_MIXER = {'dwconv': 0, 'norm': 1, 'expand': 2, 'project': 4, 'ese': 5}
# Applied in order to a key of the backbone. They cover timm (whole or `features_only`) and the
# authors' ImageNet, mmseg and mmdet files, and leave our own keys as they are.
_RENAMES = [
    (r'^timm_model\.', ''),
    (r'^stem(\.stem)?[._]0\.', 'stem.conv.'),
    (r'^stem(\.stem)?[._]1\.', 'stem.norm.'),
    (r'^dense_stages[._](\d+)\.[02]\.dense_block(\d+)\.', r'blocks.\1.mixers.\2.'),
    (r'^dense_stages[._](\d+)\.0\.', r'blocks.\1.transition.norm.'),
    (r'^dense_stages[._](\d+)\.1\.', r'blocks.\1.transition.conv.'),
    *((rf'\.layers\.layers\.{i}\.', f'.{name}.') for name, i in _MIXER.items()),
    (r'^norm_modules\.', 'out_norms.'),
    (r'^head\.norm\.', 'pool_norms.3.'),
]
_TO_TIMM = [
    (r'^stem\.conv\.', 'stem.0.'),
    (r'^stem\.norm\.', 'stem.1.'),
    (r'^blocks\.(\d+)\.transition\.norm\.', r'dense_stages.\1.0.'),
    (r'^blocks\.(\d+)\.transition\.conv\.', r'dense_stages.\1.1.'),
    (r'^blocks\.0\.mixers\.', 'dense_stages.0.0.dense_block'),
    (r'^blocks\.(\d+)\.mixers\.', r'dense_stages.\1.2.dense_block'),
    *((rf'(dense_block\d+)\.{name}\.', rf'\1.layers.layers.{i}.') for name, i in _MIXER.items()),
    (r'^pool_norms\.3\.', 'head.norm.'),
]
_PREFIXES = 'backbone.', 'visual.trunk.'  # OpenMMLab's models, and OpenCLIP's image tower
_CLASSIFIER = ('head.fc.', 'fc.')


def our_key(key: str) -> str:
    """Our name for a key of the backbone."""
    for pattern, replacement in _RENAMES:
        key = re.sub(pattern, replacement, key)
    return key


def timm_key(key: str) -> str:
    """timm's name for one of our RDNet's keys."""
    for pattern, replacement in _TO_TIMM:
        key = re.sub(pattern, replacement, key)
    return key


def state_of(checkpoint: Mapping[str, Any]) -> State:
    """The tensors of a checkpoint, without the prefixes that DDP and `torch.compile` add."""
    for name in ('state_dict', 'model'):
        if isinstance(checkpoint.get(name), Mapping):
            return state_of(checkpoint[name])
    state = OrderedDict(
        (re.sub(r'^(module\.|_orig_mod\.)+', '', key), value)
        for key, value in checkpoint.items()
        if isinstance(key, str) and isinstance(value, Tensor)
    )
    vars(state)['_metadata'] = getattr(checkpoint, '_metadata', {})  # the modules' versions
    return state


def backbone_prefix(state: State, stated: str | None) -> str:
    """How the backbone's keys start: as `stated`, or else in a usual way, or else with nothing."""
    if stated is None:
        return next((start for start in _PREFIXES if any(k.startswith(start) for k in state)), '')
    return stated and stated.rstrip('.') + '.'


def split_backbone(state: State, prefix: str | None = None) -> tuple[State, State]:
    """Split a file's tensors into the backbone's, under our names, and the rest.

    The backbone's keys are those under its `backbone_prefix`, except the classifier's.
    """
    start = backbone_prefix(state, prefix)
    backbone, rest = {}, {}
    for key, value in state.items():
        name = our_key(key.removeprefix(start))
        if key.startswith(start) and not name.startswith(_CLASSIFIER):
            backbone[name] = value
        else:
            rest[key] = value
    return backbone, rest
