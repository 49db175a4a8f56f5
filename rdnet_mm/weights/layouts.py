"""Rename the keys of other projects' RDNet files to ours."""

import re
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import Tensor

State = dict[str, Tensor]

# Applied in order to a key of the backbone. They cover timm (whole or `features_only`) and the
# authors' ImageNet, mmseg and mmdet files, and leave our own keys as they are.
_RENAMES = [
    (r'^timm_model\.', ''),
    (r'^stem(\.stem)?[._]0\.', 'stem.conv.'),
    (r'^stem(\.stem)?[._]1\.', 'stem.norm.'),
    (r'^dense_stages[._](\d+)\.[02]\.dense_block(\d+)\.', r'blocks.\1.mixers.\2.'),
    (r'^dense_stages[._](\d+)\.0\.', r'blocks.\1.transition.norm.'),
    (r'^dense_stages[._](\d+)\.1\.', r'blocks.\1.transition.conv.'),
    (r'\.layers\.layers\.0\.', '.dwconv.'),
    (r'\.layers\.layers\.1\.', '.norm.'),
    (r'\.layers\.layers\.2\.', '.expand.'),
    (r'\.layers\.layers\.4\.', '.project.'),
    (r'\.layers\.layers\.5\.', '.ese.'),
    (r'^norm_modules\.', 'out_norms.'),
    (r'^head\.norm\.', 'pool_norms.3.'),
]
_CLASSIFIER = ('head.fc.', 'fc.')


def our_key(key: str) -> str:
    """Our name for a key of the backbone."""
    for pattern, replacement in _RENAMES:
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


def split_backbone(state: State, prefix: str | None = None) -> tuple[State, State]:
    """Split a file's tensors into the backbone's, under our names, and the rest.

    The backbone is what lies under `prefix`. Without one it is what lies under `backbone.`, or
    in a file that has no such key, all but the classifier.
    """
    if prefix is None and any(key.startswith('backbone.') for key in state):
        prefix = 'backbone'
    start = prefix.rstrip('.') + '.' if prefix else ''
    backbone, rest = {}, {}
    for key, value in state.items():
        name = our_key(key.removeprefix(start))
        if key.startswith(start) and not name.startswith(_CLASSIFIER):
            backbone[name] = value
        else:
            rest[key] = value
    return backbone, rest
