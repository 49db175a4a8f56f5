"""Register `FastConv2d` for `conv_cfg`, and build `rdnet_mm.nn`'s layers from configs."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from mmcv.cnn import build_activation_layer, build_norm_layer
from mmengine.registry import MODELS
from torch import nn

from rdnet_mm.nn.layers import FastConv2d, GroupNorm2d, LayerNorm2d

Cfg = Mapping[str, Any]

MODELS.register_module(module=FastConv2d)
#: The `conv_cfg` of our detection parts, unless a config gives another.
FAST_CONV = {'type': 'FastConv2d', 'channels_last': True}


def layer_options(options: Cfg) -> dict[str, Any]:
    """Replace `norm_cfg` with a factory `norm`, and so on. A config of None keeps the default."""
    builders = {'norm_cfg': _norm, 'out_norm_cfg': _norm, 'act_cfg': build_activation_layer}
    result = {key: value for key, value in options.items() if key not in builders}
    for key, build in builders.items():
        if options.get(key):
            result[key.removesuffix('_cfg')] = partial(build, dict(options[key]))
    return result


def _norm(cfg: dict[str, Any], channels: int) -> nn.Module:
    if cfg['type'] in ('LN', 'LN2d'):  # over channels, as mmpretrain's ConvNeXt reads them
        norm = LayerNorm2d(channels, cfg.get('eps', 1e-6))
        return norm.requires_grad_(cfg.get('requires_grad', True))
    if cfg['type'] == 'GN' and cfg.get('affine', True):
        groups = GroupNorm2d(cfg['num_groups'], channels, cfg.get('eps', 1e-5))
        return groups.requires_grad_(cfg.get('requires_grad', True))
    return build_norm_layer({k: v for k, v in cfg.items() if k != '_scope_'}, channels)[1]
