"""Write a model's weights as a .safetensors file."""

from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from torch import Tensor

from rdnet_mm.compat.registered_types import NeedsConfig
from rdnet_mm.engine.stored_config import config_to_store
from rdnet_mm.errors import UserError
from rdnet_mm.outputs import write_whole
from rdnet_mm.weights.backbones import layout_of
from rdnet_mm.weights.files import as_safetensors
from rdnet_mm.weights.layouts import split_backbone, timm_key


def export_weights(
    cfg: Config, model: Any, metadata: dict[str, Any], out: Path, for_timm: bool
) -> str:
    """Write the weights, with the config if they are a whole model. Returns a short report."""
    state = _timm_state(model) if for_timm else model.state_dict()
    report = 'It holds only the backbone.'
    if not for_timm or 'head.fc.weight' in state:
        try:
            metadata = metadata | {'cfg': config_to_store(cfg, out.name)}
            report = 'It holds the weights and the config.'
        except NeedsConfig as error:
            report = f'Keep the config with it, because {error.reason}.'
    write_whole(out, lambda path: path.write_bytes(as_safetensors(state, metadata)))
    return report


def _timm_state(model: Any) -> dict[str, Tensor]:
    backbone = model.backbone
    if layout_of(backbone) != 'timm' or backbone.out_indices[-1] != 3:
        raise UserError('--layout timm is for an RDNet with all four stages.')
    own, rest = split_backbone(model.state_dict())
    state = {timm_key(key): value for key, value in own.items()}
    state = {key: value for key, value in state.items() if '_norms.' not in key}
    if 'head.norm.weight' in state:
        return state | {key: value for key, value in rest.items() if key.startswith('head.fc.')}
    # timm keeps this norm even with no classifier.
    ones = torch.ones(backbone.out_channels[-1])
    return state | {'head.norm.weight': ones, 'head.norm.bias': 0 * ones}
