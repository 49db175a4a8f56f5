"""The exported graph of a segmentor."""

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils.fusion import fuse_conv_bn_eval

from rdnet_mm.nn.layers import is_plain
from rdnet_mm.tasks.export import Exporter, Logits


class _FullSizeLogits(Logits):
    def forward(self, images: Tensor, *constants: Tensor) -> tuple[Tensor, ...]:
        (logits,), align = super().forward(images), self.head.align_corners
        return (F.interpolate(logits, images.shape[2:], mode='bilinear', align_corners=align),)

    def prepare(self) -> None:
        """Also fold the head's BatchNorms. No runtime can once `upsample_conv` has split a conv."""
        from mmcv.cnn import ConvModule

        super().prepare()
        for layer in list(self.head.modules()):
            if (
                is_plain(layer, ConvModule)
                and layer.order == ('conv', 'norm', 'act')
                and is_plain(layer.conv, nn.Conv2d)
                and isinstance(layer.norm, _BatchNorm)
                and layer.norm.track_running_stats
            ):
                layer.conv, layer.with_norm = fuse_conv_bn_eval(layer.conv, layer.norm), False


EXPORTER = Exporter(lambda model: _FullSizeLogits(model, model.decode_head), ['UPerHead'])
