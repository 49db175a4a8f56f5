"""The backbones that `--backbone` takes, with all that `new`, `swap` and the loader need to know.

To add one, subclass `rdnet_mm.nn.Backbone`, register it in `rdnet_mm.models.backbones`, and give
it a row in `BACKBONES`. `--help` lists these names, so this module must not import torch.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pkgutil import resolve_name
from typing import Any

#: `--backbone timm/NAME` names one of timm's models.
TIMM = 'timm/'
#: `swap --backbone keep` leaves a config's own backbone in place.
KEEP = 'keep'


@dataclass(frozen=True)
class BackboneSpec:
    """One size of one network."""

    #: The `arch` in a config, and the source of the weights that training starts from.
    arch: str
    weights: str
    #: The plain PyTorch class, as 'MODULE:CLASS'. mmpretrain's registry has it as CLASS.
    network: str
    drop_path_rate: float = 0.1
    #: More arguments for the backbone's config, by the name of the task that needs them.
    task_options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    #: The arguments that make it return a pooled vector, if it can. Otherwise a neck pools.
    pooling_options: Mapping[str, Any] = field(default_factory=dict)
    #: The other layout that its weights convert to or from. A 'timm' network can be exported under
    #: timm's keys, and a 'resnet_d' one can start from the weights of timm's ResNet-D.
    layout: str | None = None
    #: A piece of its state dict's keys, by which an error can name a file of an unknown size.
    key_marker: str | None = None
    #: The normalisation that the weights expect, for RGB values from 0 to 255.
    mean: tuple[float, ...] = (123.675, 116.28, 103.53)
    std: tuple[float, ...] = (58.395, 57.12, 57.375)

    @property
    def type(self) -> str:
        return self.network.partition(':')[2]

    def widths(self, pooled: bool) -> tuple[int, ...]:
        """The channels of the four stages. If `pooled`, the last are those of the pooled vector."""
        return self.skeleton().out_channels

    def skeleton(self) -> Any:
        """The network with all four outputs, on the meta device: it has shapes and no values."""
        import torch

        network = resolve_name(self.network)
        with torch.device('meta'):
            return network(self.arch, out_indices=(0, 1, 2, 3))


#: The `task_options` of a network without BatchNorm. Its features grow large with depth, so a
#: detector gets a norm on each output, as RDNet's released detectors have.
WITHOUT_BATCH_NORM = {'det': {'out_norm_cfg': {'type': 'GN', 'num_groups': 1}}}
#: Those of a timm model with BatchNorm. A detector sees too few images at a time to update it.
TIMM_WITH_BATCH_NORM = {'seg': {'sync_bn': True}, 'det': {'norm_eval': True}}

_rdnet = partial(
    BackboneSpec,
    network='rdnet_mm.nn:RDNet',
    task_options=WITHOUT_BATCH_NORM,
    # The norm after the pooling has pretrained weights too, which a pooling neck would lose.
    pooling_options={'gap_before_final_norm': True},
    layout='timm',
    key_marker='.mixers.',
)
_lcfnet = partial(
    BackboneSpec,
    weights='hf://timm/resnet50d.ra2_in1k',  # no LCFNet weights have been released
    network='rdnet_mm.nn:LCFNet',
    task_options={task: {'norm_cfg': {'type': 'SyncBN'}} for task in ('seg', 'det')},
    layout='resnet_d',
    key_marker='.branch.',
)
BACKBONES = {
    'rdnet_t': _rdnet('tiny', 'hf://naver-ai/rdnet_tiny.nv_in1k'),
    'rdnet_s': _rdnet('small', 'hf://naver-ai/rdnet_small.nv_in1k', drop_path_rate=0.2),
    'rdnet_b': _rdnet('base', 'hf://naver-ai/rdnet_base.nv_in1k', drop_path_rate=0.3),
    'rdnet_l': _rdnet('large', 'hf://naver-ai/rdnet_large.nv_in1k', drop_path_rate=0.4),
    'lcfnet_s': _lcfnet('small'),
    'lcfnet_m': _lcfnet('medium'),
    'lcfnet_l': _lcfnet('large'),
}


def layout_of(backbone: object) -> str | None:
    """The `layout` of a built backbone, or None if the table has no row of its class."""
    rows = (spec for spec in BACKBONES.values() if isinstance(backbone, resolve_name(spec.network)))
    return next((spec.layout for spec in rows), None)
