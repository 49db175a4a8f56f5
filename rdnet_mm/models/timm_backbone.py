"""Any timm model that has feature maps at strides 4 to 32, as an mmpretrain backbone."""

import inspect
from collections.abc import Sequence
from math import log2
from typing import Any

import torch
from mmengine.device import get_device
from mmengine.dist import is_distributed
from mmengine.model import BaseModule
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from rdnet_mm.errors import UserError, refusing
from rdnet_mm.models.backbones import StrictInit
from rdnet_mm.models.layers import Cfg, layer_options
from rdnet_mm.nn.backbone import batch_norms, resolve_indices, stage_strides
from rdnet_mm.nn.graph import leaves
from rdnet_mm.weights.timm_models import load_timm, pretrained_cfg

#: Not square, and no model's own size, so that a model that takes only one size is found out.
_TRIAL_SHAPE = (128, 160)


@MODELS.register_module()
class Timm(StrictInit, BaseModule):
    """A timm model, with the arguments and the outputs of our own backbones.

    Building it downloads nothing. Its weights come from `init_cfg` or from a checkpoint.

    Args:
        arch: timm's name for the model, such as 'convnext_tiny.fb_in1k'.
        out_indices: The stages to return. They have strides 4, 8, 16 and 32, whatever timm's own
            numbering is.
        gap_before_final_norm: Return the vector that timm's classifier reads, in place of maps.
        sync_bn: Share BatchNorm's statistics between ranks.
        options: More arguments for `timm.create_model`, such as `drop_path_rate`.
    """

    def __init__(
        self,
        arch: str,
        in_channels: int = 3,
        out_indices: int | Sequence[int] = (3,),
        output_stride: int = 32,
        frozen_stages: int = -1,
        norm_eval: bool = False,
        with_cp: bool = False,
        sync_bn: bool = False,
        gap_before_final_norm: bool = False,
        out_norm_cfg: Cfg | None = None,
        out_norm_indices: Sequence[int] | None = None,
        init_cfg: Cfg | list[Cfg] | None = None,
        pretrained: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(init_cfg=init_cfg, pretrained=pretrained)
        self.title = f'timm/{arch}'
        self.out_indices = resolve_indices(out_indices, 4)
        self.pooled, self.norm_eval, self.with_cp = gap_before_final_norm, norm_eval, with_cp
        if not -1 <= frozen_stages <= 4:
            raise UserError(f'frozen_stages={frozen_stages} must be from -1 to 4.')
        if self.pooled and self.out_indices != (3,):
            raise UserError('gap_before_final_norm gives one vector, so needs out_indices=(3,).')
        if output_stride != 32:
            options['output_stride'] = output_stride
        with refusing(f'{self.title} cannot be built with {options or "its defaults"}'):
            self.net = _create(arch, in_chans=in_channels, **options)
        #: The keys of the whole network, which a file may hold although the rest is pruned.
        self.whole_keys = set(self.net.state_dict())
        #: The width of the vector that timm's classifier reads.
        self.classifier_channels = self.net.head_hidden_size

        strides = stage_strides(output_stride)
        size = options.get('img_size', _TRIAL_SHAPE)
        image = torch.zeros(1, in_channels, *((size, size) if isinstance(size, int) else size))
        taps, stages = self._find_stages(image, strides)
        self._taps = [taps[i] for i in self.out_indices]
        self.out_strides = tuple(strides[i] for i in self.out_indices)
        if self.pooled:
            self.net.reset_classifier(0)
        else:
            self.net.prune_intermediate_layers(self._taps, prune_norm=True)
        with torch.enable_grad():
            outputs = self._features(image)
        self.out_channels = tuple(x.shape[1] for x in outputs)
        self._depths = _depths(self.net)
        self._freeze(frozen_stages, stages, used=leaves(*outputs))

        self.out_norms = nn.ModuleDict()
        if out_norm_cfg:
            norm = layer_options({'norm_cfg': out_norm_cfg})['norm']
            for stage, channels in zip(self.out_indices, self.out_channels, strict=True):
                if out_norm_indices is None or stage in out_norm_indices:
                    self.out_norms[str(stage)] = norm(channels)
        if with_cp:
            with refusing(f'{self.title} does not support with_cp'):
                self.net.set_grad_checkpointing(True)
        if sync_bn and is_distributed():
            self._synchronise_norms()
        self._norm_count = len(_norms_with_activations(self.net))
        self.train()

    def _find_stages(self, image: Tensor, strides: list[int]) -> tuple[list[int], list[Tensor]]:
        """timm's index for each of our four stages, and that stage's output for `image`."""
        info = getattr(self.net, 'feature_info', [])
        theirs = [feature['reduction'] for feature in getattr(info, 'info', info)]
        deepest = {stride: i for i, stride in enumerate(theirs)}
        taps = [deepest.get(stride, -1) for stride in strides]
        if strides[-1] < 32:  # dilated stages share a stride
            taps = list(range(len(theirs)))[-4:]
        if len(taps) == 4 and min(taps) >= 0:
            if not hasattr(self.net, 'forward_intermediates'):
                raise UserError(f'{self.title} gives no feature maps in this timm. Upgrade timm.')
            height, width = image.shape[2:]
            failure = f'{self.title} does not take images of any size, such as {width}×{height}'
            with refusing(failure), torch.enable_grad():
                maps = self.net.eval().forward_intermediates(image, taps, intermediates_only=True)
            theirs = [2 ** round(log2(height / x.shape[2])) for x in maps]
            if theirs == strides:
                return taps, maps
        found = f'feature maps at strides {sorted(set(theirs))}' if theirs else 'no feature maps'
        raise UserError(
            f'{self.title} has {found}, and a backbone needs them at strides {strides}. '
            'Choose a model with four stages, such as a ResNet, a ConvNeXt or a Swin.'
        )

    def _freeze(self, frozen_stages: int, stages: list[Tensor], used: set[Tensor]) -> None:
        """Freeze the first stages, and what no output uses: DDP would wait for its gradient."""
        early = leaves(stages[frozen_stages - 1]) if frozen_stages > 0 else set()
        for name, parameter in self.net.named_parameters():
            in_stem = frozen_stages >= 0 and self._depths[name] == 0
            if in_stem or parameter in early or parameter not in used:
                parameter.requires_grad_(False)
        #: The layers that no output uses, which a file may therefore lack.
        self.idle = {n.rpartition('.')[0] for n, p in self.net.named_parameters() if p not in used}
        self._frozen = [
            name
            for name, module in self.net.named_modules()
            if {parameter.requires_grad for parameter in module.parameters()} == {False}
        ]

    def _synchronise_norms(self) -> None:
        from timm.layers import convert_sync_batchnorm

        # The SyncBN of CPU ranks has no activation, so such norms stay local there.
        if get_device() != 'cpu' or not _norms_with_activations(self.net):
            self.net = convert_sync_batchnorm(self.net)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        """Map (N, C, H, W) images to one contiguous tensor for each of `out_indices`."""
        outputs = []
        for stage, y in zip(map(str, self.out_indices), self._features(x), strict=True):
            outputs.append(
                (self.out_norms[stage](y) if stage in self.out_norms else y).contiguous()
            )
        if self.with_cp and self.training:
            self._count_batch_once(outputs)
        return tuple(outputs)

    def _features(self, x: Tensor) -> list[Tensor]:
        if self.pooled:
            return [self.net.forward_head(self.net.forward_features(x), pre_logits=True)]
        return self.net.forward_intermediates(x, self._taps, intermediates_only=True)

    def _count_batch_once(self, outputs: list[Tensor]) -> None:
        """Undo the second update of BatchNorm's statistics, which timm's checkpointing causes."""
        norms = [norm for norm in batch_norms(self.net) if norm.training]
        self._statistics = [(b, b.clone()) for norm in norms for b in norm.buffers()]
        after_backward = torch.autograd.Variable._execution_engine.queue_callback
        for x in outputs:
            if norms and x.requires_grad:
                x.register_hook(lambda _: after_backward(self._restore_statistics))

    def _restore_statistics(self) -> None:
        while self._statistics:
            buffer, value = self._statistics.pop()
            buffer.data.copy_(value)

    def train(self, mode: bool = True) -> 'Timm':
        if len(_norms_with_activations(self.net)) != self._norm_count:
            raise UserError(
                f'Converting the BatchNorm layers of {self.title} has dropped their activations. '
                "Remove the config's top-level `sync_bn`, and set `model.backbone.sync_bn=True`."
            )
        super().train(mode)
        for name in self._frozen:
            self.net.get_submodule(name).eval()
        for norm in batch_norms(self) if self.norm_eval else ():
            norm.eval()
        return self

    def get_layer_depth(self, param_name: str, prefix: str = '') -> tuple[int, int]:
        """A parameter's depth among timm's layer groups, and the number of depths.

        The stem is at 0. Output norms and whatever lies outside `prefix` are deepest.
        """
        head, start = self._depths[''], f'{prefix}net.'
        inside = param_name.startswith(start)
        return self._depths[param_name.removeprefix(start)] if inside else head, head + 1

    def _load_weights(self, source: str, prefix: str | None) -> str:
        return load_timm(self, source, prefix)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        state, prefix, *_ = args
        if any(key.startswith(prefix) for key in state):
            self.is_init = True  # or a later `init_weights` would load ImageNet's over these
        super()._load_from_state_dict(*args, **kwargs)


def _create(arch: str, **options: Any) -> Any:
    """timm's model with random weights, for inputs of any size if it has a switch for that."""
    fixed_size = pretrained_cfg(arch).fixed_input_size
    import timm

    net = timm.create_model(arch, **options)
    if fixed_size and 'strict_img_size' in inspect.signature(type(net)).parameters:
        net = timm.create_model(arch, **{'strict_img_size': False, **options})
    return net


def _depths(net: Any) -> dict[str, int]:
    """Each parameter's layer group. The key '' has the last one, which timm leaves for heads."""
    from timm.models._manipulate import group_with_matcher

    named = [*net.named_parameters(), ('', None)]
    return group_with_matcher(named, net.group_matcher(coarse=False), reverse=True)


def _norms_with_activations(net: nn.Module) -> list[nn.Module]:
    """timm's `BatchNormAct2d` layers, which the usual SyncBN converters take for plain ones."""
    from timm.layers import BatchNormAct2d, SyncBatchNormAct

    return [m for m in net.modules() if isinstance(m, BatchNormAct2d | SyncBatchNormAct)]
