"""The networks of `rdnet_mm.nn` as mmpretrain backbones."""

from typing import Any

from mmengine.logging import print_log
from mmengine.model import BaseModule, initialize
from mmpretrain.registry import MODELS
from torch.nn import Module

from rdnet_mm import nn
from rdnet_mm.errors import UserError
from rdnet_mm.models.layers import Cfg, layer_options
from rdnet_mm.weights.layouts import State, our_key, split_backbone
from rdnet_mm.weights.loading import check_fit, load_backbone
from rdnet_mm.weights.sources import DownloadError


class StrictInit(Module):
    """Gives a backbone mmengine's `init_cfg`, with weights that load strictly under any runner."""

    is_init: bool
    #: Tells `strict_pretrained` that there is nothing left for it to check.
    loads_strictly = True

    def __init__(
        self,
        *args: Any,
        init_cfg: Cfg | list[Cfg] | None = None,
        pretrained: str | None = None,
        **options: Any,
    ) -> None:
        if pretrained is not None:
            raise UserError(
                f'model.pretrained={pretrained!r} belongs to the backbone that this one replaces. '
                "Set `pretrained=None` in `model`; weights go in the backbone's `init_cfg`."
            )
        super().__init__(*args, **layer_options(options))
        self.init_cfg = init_cfg

    def init_weights(self) -> None:
        # This leaves `is_init` unset. A parent applies its own `init_cfg` to every layer first,
        # and would skip a backbone that had already been initialised.
        if self.is_init or not self.init_cfg:
            return
        steps = self.init_cfg if isinstance(self.init_cfg, list) else [self.init_cfg]
        initialize(self, [step for step in steps if step['type'] != 'Pretrained'])
        for step in steps:
            if step['type'] == 'Pretrained':
                self._load_pretrained(step['checkpoint'], step.get('prefix'))
        self.is_init = False

    def _load_pretrained(self, source: str, prefix: str | None) -> None:
        try:
            report = self._load_weights(source, prefix)
        except DownloadError as error:
            raise UserError(
                f'{error}\nPass it as `--pretrained FILE`. To train from random weights, '
                'pass `--pretrained none`.'
            ) from error
        print_log(report, logger='current')
        init_log = getattr(self, '_params_init_info', {})  # mmengine logs it after `init_weights`
        for parameter in self.parameters():
            if (info := init_log.get(parameter)) is not None:
                info['init_info'] = f'Loaded from {source}'

    def _load_weights(self, source: str, prefix: str | None) -> str:
        """Load a file or raise, and return a line for the log."""
        raise NotImplementedError


class StrictWeights(StrictInit, nn.Backbone):
    """`StrictInit` for our own networks, which load from any known key layout."""

    def _load_weights(self, source: str, prefix: str | None) -> str:
        return load_backbone(self, source, prefix)

    def _checkpoint_filter(self, state: State, prefix: str, *_: Any) -> None:
        """`ImageClassifier` calls this. It adds `backbone.` to the keys of a timm-style file."""
        if not prefix and not any(key.startswith('backbone.') for key in state):
            backbone, rest = split_backbone(state)
            state.clear()
            state.update({f'backbone.{key}': value for key, value in backbone.items()}, **rest)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        # Every way to load a whole model passes through here, the toolboxes' inferencers too.
        state, prefix, *_ = args
        keys = [key for key in state if key.startswith(prefix)]
        if keys:
            ours = {our_key(key.removeprefix(prefix)): state.pop(key) for key in keys}
            check_fit(self, ours, 'The checkpoint')
            state.update({prefix + key: value for key, value in ours.items()})
            self.is_init = True
        super()._load_from_state_dict(*args, **kwargs)


@MODELS.register_module()
class RDNet(StrictWeights, nn.RDNet, BaseModule):
    """`rdnet_mm.nn.RDNet`, with `norm_cfg`, `act_cfg`, `out_norm_cfg` and `init_cfg`."""


@MODELS.register_module()
class LCFNet(StrictWeights, nn.LCFNet, BaseModule):
    """`rdnet_mm.nn.LCFNet`, with `norm_cfg`, `act_cfg` and `init_cfg`."""


@MODELS.register_module()
class LCFResNetCIFAR(StrictWeights, nn.LCFResNetCIFAR, BaseModule):
    """`rdnet_mm.nn.LCFResNetCIFAR`, with `norm_cfg`, `act_cfg` and `init_cfg`."""
