"""Look up the backbone that `--backbone` names: a row of our table, or one of timm's models."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pkgutil import resolve_name

import torch

from rdnet_mm.compat.packages import require_toolbox
from rdnet_mm.errors import UserError
from rdnet_mm.nn.backbone import batch_norms
from rdnet_mm.weights.backbones import (
    BACKBONES,
    TIMM,
    TIMM_WITH_BATCH_NORM,
    WITHOUT_BATCH_NORM,
    BackboneSpec,
)
from rdnet_mm.weights.timm_models import pretrained_cfg, weights_source

_TIMM_NETWORK = 'rdnet_mm.models.timm_backbone:Timm'


def backbone_named(name: str) -> BackboneSpec:
    """The spec of 'rdnet_t', 'timm/resnet50' and so on, or a refusal with the reason."""
    if name.startswith(TIMM):
        return _timm_spec(name.removeprefix(TIMM))
    if name not in BACKBONES:
        known = ', '.join(BACKBONES)
        raise UserError(f'There is no backbone {name!r}. Choose from {known} and {TIMM}NAME.')
    return BACKBONES[name]


@dataclass(frozen=True, kw_only=True)
class _TimmSpec(BackboneSpec):
    channels: tuple[int, ...]
    #: Some models have layers between their last map and their classifier.
    pooled_channels: int

    def widths(self, pooled: bool) -> tuple[int, ...]:
        return (*self.channels[:3], self.pooled_channels) if pooled else self.channels


@cache
def _timm_spec(name: str) -> BackboneSpec:
    record = pretrained_cfg(name)
    require_toolbox('mmpretrain')
    # The config holds the tag, since a later timm may have other default weights.
    arch = '.'.join(filter(None, [name.partition('.')[0], record.tag]))
    build, maps, drop_path_rate = resolve_name(_TIMM_NETWORK), None, 0.1
    with torch.random.fork_rng(devices=[]):
        with suppress(UserError):  # not every model has drop path
            maps = build(arch, out_indices=range(4), drop_path_rate=drop_path_rate)
        if maps is None:
            maps, drop_path_rate = build(arch, out_indices=range(4)), 0.0
    if not (weights := weights_source(record)):
        raise UserError(f'timm has no pretrained weights for {arch}. Choose a model that has them.')
    return _TimmSpec(
        arch,
        weights,
        _TIMM_NETWORK,
        drop_path_rate,
        task_options=TIMM_WITH_BATCH_NORM if batch_norms(maps) else WITHOUT_BATCH_NORM,
        pooling_options={'gap_before_final_norm': True},
        mean=tuple(round(255 * value, 3) for value in record.mean),
        std=tuple(round(255 * value, 3) for value in record.std),
        channels=maps.out_channels,
        pooled_channels=maps.classifier_channels,
    )
