"""Make `init_cfg=dict(type='Pretrained')` strict for any part of a model.

mmengine only logs the keys that did not match, and many backbones load their files in their own
way. All of those ways end in `Module._load_from_state_dict`, so this watches what arrives there.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from mmengine.logging import print_log
from torch import nn

from rdnet_mm.cfg.walk import is_pretrained, nodes, type_name
from rdnet_mm.errors import UserError, some
from rdnet_mm.weights.layouts import State
from rdnet_mm.weights.loading import describe_misfit, misshapen

# The norms that a backbone puts on its outputs: norm0, out_norms.2, norm_list.1, ln1.
_OUTPUT_NORM = re.compile(r'(backbone\.)?(\w*norm(s|_list)?\d*(\.\d+)?|ln\d*)\.\w+')
# What the toolboxes add to a pretrained ResNet: deformable and switchable convs, and plugins.
# mmseg adds layer scales and relative positions to MAE's ViT.
_ADDED_LAYER = re.compile(
    r'\.(conv_offset|(context|gen_attention|nonlocal)_block\w*|rfp_conv'
    r'|switch|weight_diff|(pre|post)_context|offset_[sl]'
    r'|gamma_[12]|relative_position_bias_table)\b'
)
# Buffers that some files hold although the network computes them.
_COMPUTED = ('attn_mask', 'num_batches_tracked', 'relative_coords_table', 'relative_position_index')


@contextmanager
def strict_pretrained(
    model: nn.Module, may_differ: Sequence[str] = (), name: str = ''
) -> Iterator[None]:
    """Call `init_weights` inside this. Raises if a `Pretrained` file does not fit its part.

    Args:
        may_differ: Patterns. A key of the model or the file in which one is found need not fit.
        name: The path of `model` within the whole model, such as 'backbone', if it is a part.
    """
    parts = [
        _Part(path, module, source, may_differ)
        for path, module in model.named_modules(prefix=name)
        if not getattr(module, 'loads_strictly', False) and not getattr(module, 'is_init', False)
        if (source := _source(module))
    ]
    with ExitStack() as hooks:
        for part in parts:
            for path, layer in part.module.named_modules(remove_duplicate=False):
                watch = partial(part.watch, path, layer)
                hooks.enter_context(layer._register_load_state_dict_pre_hook(watch))
        try:
            yield
        except (AssertionError, IndexError, KeyError, RuntimeError) as error:
            # Backbones that read their own files raise these for another network's file.
            if failed := next((part for part in parts if part.problems()), None):
                raise failed.refusal(f'  {type(error).__name__}: {str(error)[:500]}') from error
            raise
    for part in parts:
        if problems := part.problems():
            raise part.refusal(problems)
        print_log(part.report(), logger='current')


def _source(module: nn.Module) -> str | None:
    """The file that `module.init_weights` is to load, if there is one."""
    for step in nodes(getattr(module, 'init_cfg', None)):
        # The backbones that read their own files do not all ask for a `type`.
        if 'checkpoint' in step and (is_pretrained(step) or not type_name(step)):
            return step['checkpoint']
    older = getattr(module, 'pretrained', None)  # the argument that `init_cfg` replaced
    return older if isinstance(older, str) and ('://' in older or Path(older).is_file()) else None


class _Part:
    """A module that has a `Pretrained` step, and what has been loaded into it."""

    def __init__(self, name: str, module: nn.Module, source: str, may_differ: Sequence[str]):
        self.name, self.module, self.source, self.may_differ = name, module, source, may_differ
        # BatchNorm supplies its own counter where a file lacks it.
        self.own = {k: v for k, v in module.state_dict().items() if not k.endswith(_COMPUTED)}
        self.loaded: set[str] = set()
        self.misshapen: dict[str, str] = {}
        self.resized: set[str] = set()  # only the number of outputs differs
        self.unused: list[str] = []

    def watch(self, name: str, layer: nn.Module, state: State, prefix: str, *rest: Any) -> None:
        if not name and not prefix:
            *_, self.unused, _ = rest  # the loader goes on to fill this list
        offered = {
            _joined(name, leaf): state[prefix + leaf]
            for leaf in (*layer._parameters, *layer._buffers)
            if prefix + leaf in state and _joined(name, leaf) in self.own
        }
        wrong = misshapen(offered, self.own)
        self.loaded |= offered.keys() - wrong.keys()
        self.misshapen |= wrong
        self.resized |= {key for key in wrong if offered[key].shape[1:] == self.own[key].shape[1:]}

    def missing(self) -> list[str]:
        """The learned tensors that did not load. Other buffers follow from the architecture."""
        parameters = dict(self.module.named_parameters())
        learned = (key for key in self.own if key in parameters or 'running_' in key)
        return [key for key in learned if key not in self.loaded]

    def problems(self) -> str:
        if not self.loaded and not self.misshapen:
            theirs = f', and the file has {some(self.unused)}' if self.unused else ''
            return f'  No key matches: the model has {some(list(self.own))}{theirs}'
        begun, stages = set(map(_layer, self.loaded)), set(map(_stage, self.own))
        missing = [
            key
            for key in self.missing()
            if not (self._exempt(key) or key in self.misshapen or _ADDED_LAYER.search(key))
            and not (_OUTPUT_NORM.fullmatch(key) and _layer(key) not in begun)
        ]
        new_classes = self.resized == self.misshapen.keys()
        wrong = {
            key: text
            for key, text in self.misshapen.items()
            if not (self._exempt(key) or (new_classes and 'head' in _joined(self.name, key)))
        }
        # A file may hold a classifier or later stages, but nothing more inside a stage in use.
        unused = [
            key
            for key in self.unused
            if _stage(key) in stages
            and not (self._exempt(key) or key.endswith(_COMPUTED) or self._is_conv_bias(key))
        ]
        return describe_misfit(missing, wrong, unused)

    def _is_conv_bias(self, key: str) -> bool:
        """mmdet's Caffe ResNet files have biases for convs to which its ResNet gives none."""
        weight = f'{_layer(key)}.weight'
        return key.endswith('.bias') and weight in self.loaded and self.own[weight].ndim == 4

    def _exempt(self, key: str) -> bool:
        key = _joined(self.name, key)
        is_classifier = not self.name and key.startswith('head.')
        return is_classifier or any(re.search(pattern, key) for pattern in self.may_differ)

    def refusal(self, problems: str) -> UserError:
        return UserError(
            f'{self.source} does not fit {self._title()}.\n{problems}\n'
            "Give weights that were saved from this network, or set the `init_cfg`'s `prefix`. "
            'If the difference is intended, list patterns for those keys in a top-level '
            '`pretrained_may_differ`.'
        )

    def report(self) -> str:
        notes = [f'Loaded {len(self.loaded)} tensors into {self._title()} from {self.source}']
        for what, keys in (('newly initialised', self.missing()), ('skipped', self.unused)):
            if keys:
                notes.append(f'{what}: {some(_layers(keys, self.loaded), 12)}')
        return '; '.join(notes)

    def _title(self) -> str:
        return f'{_joined("model", self.name)} ({type(self.module).__name__})'


def _joined(*names: str) -> str:
    return '.'.join(filter(None, names))


def _layer(key: str) -> str:
    return key.rpartition('.')[0] or key


def _layers(keys: Iterable[str], loaded: Iterable[str]) -> list[str]:
    """`keys`, cut to their layers where none of a layer loaded, with a star for a block's index."""
    begun = {key[: dot.start()] for key in loaded for dot in re.finditer(r'\.', key)}
    names = (key if _layer(key) in begun else _layer(key) for key in keys)
    return list(dict.fromkeys(re.sub(r'(?<=\.)\d+(?=\.)', '*', name) for name in names))


def _stage(key: str) -> str:
    """A key up to its first number, as in `layer3` and `stages.2`, or else its layer."""
    numbered = re.match(r'\D*\d+', key)
    return numbered[0] if numbered else _layer(key)
