"""What timm knows about a model's weights, and their strict loading."""

import sys
from difflib import get_close_matches
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rdnet_mm.errors import UserError, some
from rdnet_mm.weights.files import read_checkpoint
from rdnet_mm.weights.layouts import State, backbone_prefix, state_of
from rdnet_mm.weights.loading import adapt_stem, describe_misfit, misshapen, needed


def pretrained_cfg(name: str) -> Any:
    """timm's record of the model `name`, with its default weights unless a tag names others."""
    if find_spec('timm') is None:
        raise UserError(f'timm/{name} needs timm, which is not installed. Run `pip install timm`.')
    import timm

    arch = name.partition('.')[0]
    if not timm.is_model(arch):
        close = get_close_matches(arch, timm.list_models())
        hint = f'Did you mean {some(close)}?' if close else '`timm.list_models()` names them all.'
        raise UserError(f'timm {timm.__version__} has no model called {arch!r}. {hint}')
    try:
        return timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError as error:
        tagged = some(timm.list_pretrained(f'{arch}.*'), 8) or 'no weights'
        raise UserError(f'timm has no weights called {name!r}. It has {tagged}.') from error


def weights_source(record: Any) -> str | None:
    """Where the weights of a `pretrained_cfg` are, in the form that `fetch` takes."""
    if record.hf_hub_id:
        return '/'.join(filter(None, [f'hf://{record.hf_hub_id}', record.hf_hub_filename]))
    return record.url or None


def load_timm(backbone: Any, source: str | Path, prefix: str | None = None) -> str:
    """Load `source` into a `Timm` backbone, or raise and leave it untouched.

    The arguments and the result are those of `load_backbone`.
    """
    net, own = backbone.net, backbone.net.state_dict()
    state, norms = _network_state(state_of(read_checkpoint(source)), prefix, backbone.whole_keys)
    wanted = [key for key in needed(own) if key.rpartition('.')[0] not in backbone.idle]
    if not state.keys() >= set(wanted) or not state.keys() <= backbone.whole_keys:
        state = _converted(state, net)

    notes = []
    for layer in _names(net.pretrained_cfg.get('first_conv')):
        key = f'{layer}.weight'
        if key in state and state[key].shape[1:2] == (3,) and own[key].shape[1] != 3:
            state[key] = adapt_stem(state[key], own[key].shape[1])
            notes.append(f'{layer} adapted from 3 to {own[key].shape[1]} input channels')
    problems = describe_misfit(
        missing=[key for key in wanted if key not in state],
        misshapen=misshapen(state, own),
        unused=[key for key in state if key not in backbone.whole_keys],
    )
    if problems:
        raise UserError(
            f'{source} does not fit {backbone.title}.\n{problems}\n'
            "Give weights of this architecture, or set the backbone's `arch` to match the file."
        )

    whole = backbone.state_dict()
    offered = {f'net.{key}': value for key, value in state.items()} | norms
    loaded = {k: v for k, v in offered.items() if k in whole and v.shape == whole[k].shape}
    backbone.load_state_dict(whole | loaded)
    for what, keys in (
        ('newly initialised', set(needed(whole)) - loaded.keys()),
        ('skipped', offered.keys() - loaded.keys()),
    ):
        if layers := sorted({key.removeprefix('net.').rpartition('.')[0] or key for key in keys}):
            notes.append(f'{what}: {some(layers, 8)}')
    return '; '.join([f'Loaded {len(loaded)} tensors into {backbone.title} from {source}', *notes])


def _network_state(state: State, prefix: str | None, keys: set[str]) -> tuple[State, State]:
    """A file's tensors of the network, under timm's `keys`, and those of our output norms."""
    start = backbone_prefix(state, prefix)
    # timm's `features_only` models write `stages_0` for `stages.0`.
    spellings = {key.replace('_', '.'): key for key in keys}
    network, norms = {}, {}
    for key, value in state.items():
        name = key.removeprefix(start).removeprefix('net.').removeprefix('timm_model.')
        if key.startswith(f'{start}out_norms.'):
            norms[name] = value
        elif key.startswith(start):
            network[spellings.get(name.replace('_', '.'), name)] = value
    return network, norms


def _converted(state: State, net: Any) -> State:
    """`state` as timm converts the files of a model's authors, or unchanged if it cannot."""
    convert = getattr(sys.modules[type(net).__module__], 'checkpoint_filter_fn', None)
    try:
        return dict(convert(dict(state), net)) if convert else state
    except Exception:  # it is another network's file, which the caller reports key by key
        return state


def _names(names: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else names or ()
