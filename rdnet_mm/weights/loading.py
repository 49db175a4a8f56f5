"""Load a backbone strictly: whatever does not fit is an error that says what the file is."""

from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from rdnet_mm.errors import UserError, some
from rdnet_mm.nn import Backbone
from rdnet_mm.weights.backbones import BACKBONES, layout_of
from rdnet_mm.weights.files import read_checkpoint
from rdnet_mm.weights.layouts import State, split_backbone, state_of
from rdnet_mm.weights.warm_start import is_resnet_d, warm_start

_OUTPUT_NORMS = ('out_norms.', 'pool_norms.')
_STEM = 'stem.conv.weight'


def load_backbone(backbone: Backbone, source: str | Path, prefix: str | None = None) -> str:
    """Load `source` into `backbone`, or raise and leave it untouched.

    Args:
        source: `hf://OWNER/REPO[/FILE]`, a URL or a path, in any known layout.
        prefix: Where the backbone's keys start, if not at `backbone.` or at the top.

    Returns:
        A line for the log, which names each expected difference between file and network.
    """
    state, rest = split_backbone(state_of(read_checkpoint(source)), prefix)
    own = backbone.state_dict()
    notes: list[str] = []
    headline = 'Loaded {count} tensors into {title} from {source}'
    if layout_of(backbone) == 'resnet_d' and is_resnet_d(state):
        headline = 'ResNet-D warm start of {title} from {source}'
        state, notes = warm_start(backbone, state, str(source))
    if _STEM in state and state[_STEM].shape[1:2] == (3,) and own[_STEM].shape[1] != 3:
        state[_STEM] = adapt_stem(state[_STEM], own[_STEM].shape[1])
        notes.append(f'stem adapted from 3 to {own[_STEM].shape[1]} input channels')
    check_fit(backbone, state, str(source))

    loaded = {key: value for key, value in state.items() if key in own}
    backbone.load_state_dict(own | loaded)
    spare = state.keys() - own.keys()
    spare_norms = {key for key in spare if key.startswith(_OUTPUT_NORMS)}
    for what, keys, depth in (
        ('newly initialised', [key for key in needed(own) if key not in state], 2),
        ('skipped, past the last output', spare - spare_norms, 2),
        ('skipped, norms of other outputs', spare_norms, 2),
        ('skipped, not part of the backbone', rest, 1),
    ):
        if modules := sorted({'.'.join(key.split('.')[:depth]) for key in keys}):
            notes.append(f'{what}: {", ".join(modules)}')
    headline = headline.format(count=len(loaded), title=backbone.title, source=source)
    return '; '.join([headline, *notes])


def check_fit(backbone: Backbone, state: State, source: str) -> None:
    """Raise unless `state` fits `backbone`, output norms and dropped stages aside."""
    own = backbone.state_dict()
    dropped = (f'blocks.{i}.' for i in range(len(backbone.blocks), backbone.stage_bounds[-1]))
    may_go_unused = (*_OUTPUT_NORMS, *dropped)
    # A whole output norm may be absent from the file, but not half of one.
    modules = {key.rpartition('.')[0] for key in state}
    norms = [key for key in own if key.startswith(_OUTPUT_NORMS)]
    new_norms = {key for key in norms if key.rpartition('.')[0] not in modules}
    problems = describe_misfit(
        missing=[key for key in needed(own) if key not in state and key not in new_norms],
        misshapen=misshapen(state, own),
        unused=[key for key in state if key not in own and not key.startswith(may_go_unused)],
    )
    if problems:
        raise UserError(
            f'{source} does not fit: these are {_identify(state)}; '
            f'the config builds {backbone.title}.\n{problems}\n'
            "Give weights of this architecture, or set the backbone's `arch` to match the file."
        )


def misshapen(state: State, own: State) -> dict[str, str]:
    """Map each key whose shape differs to a description of the difference."""
    return {
        key: f'{key} is {tuple(value.shape)}, not {tuple(own[key].shape)}'
        for key, value in state.items()
        if key in own and value.shape != own[key].shape
    }


def describe_misfit(missing: list[str], misshapen: dict[str, str], unused: list[str]) -> str:
    """A line for each kind of misfit that there is."""
    kinds = {'missing': missing, 'misshapen': list(misshapen.values()), 'unused': unused}
    return '\n'.join(f'  {kind}: {some(keys)}' for kind, keys in kinds.items() if keys)


def adapt_stem(weight: Tensor, channels: int) -> Tensor:
    """Spread (O, 3, k, k) RGB filters over `channels`, keeping their response to a grey image."""
    if channels < 3:
        return weight.sum(dim=1, keepdim=True).repeat(1, channels, 1, 1) / channels
    colour = torch.arange(channels) % 3
    return weight[:, colour] / colour.bincount()[colour].view(1, -1, 1, 1)


def needed(keys: Iterable[str]) -> list[str]:
    """The keys that a file must have. BatchNorm supplies its own counter."""
    return [key for key in keys if not key.endswith('num_batches_tracked')]


def _identify(state: State) -> str:
    for spec in BACKBONES.values():
        backbone = spec.skeleton()
        own = backbone.state_dict()
        if not misshapen(state, own) and any(key in own for key in state if 'blocks.' in key):
            return f'{backbone.title} weights'
    signs = {s.key_marker: f'a custom {s.type}' for s in BACKBONES.values() if s.key_marker}
    for sign, network in (signs | {'layer1.0.': 'a ResNet'}).items():
        if any(sign in key for key in state):
            return f'the weights of {network}'
    return 'the weights of another network' if state else 'no backbone weights at all'
