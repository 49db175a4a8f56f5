"""IS and FID, as torch-fidelity computes them, on the features of a network that you choose."""

from collections.abc import Callable
from urllib.error import URLError

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3
from torch_fidelity.metric_fid import fid_features_to_statistics, fid_statistics_to_metric
from torch_fidelity.metric_isc import isc_features_to_metric
from torchvision.transforms.functional import normalize

from rdnet_mm.errors import UserError, refusing

#: IS is the mean over this many groups of the samples.
SPLITS = 10
#: Maps (N, 3, H, W) uint8 images to (N, D) features and, if it is a classifier, (N, K) logits.
Extractor = Callable[[Tensor], tuple[Tensor, ...]]


class Scorer:
    """Scores generated images against `real` ones. Both are (N, 3, 32, 32) uint8.

    Args:
        name: 'inception' is the network behind published scores. 'timm/NAME' is a pretrained
            classifier. 'pixels' takes the images at 4×4 as features, and gives no IS.
    """

    def __init__(self, name: str, real: Tensor) -> None:
        self.extractor = _extractor(name, real.device)
        self.real = fid_features_to_statistics(self._extract(real)[0])

    def __call__(self, images: Tensor) -> dict[str, float]:
        features, *logits = self._extract(images)
        distance = fid_statistics_to_metric(fid_features_to_statistics(features), self.real, False)
        scores = {'FID': distance['frechet_inception_distance']}
        if logits:
            scores['IS'] = isc_features_to_metric(logits[0], SPLITS)['inception_score_mean']
        return scores

    @torch.no_grad()
    def _extract(self, images: Tensor) -> list[Tensor]:
        batches = map(self.extractor, images.split(100))
        return [torch.cat(outputs).cpu() for outputs in zip(*batches, strict=True)]


class TimmExtractor(nn.Module):
    """A classifier that sees the images at 64×64, which a CPU can afford."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.net = timm.create_model(name, pretrained=True)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        net, stats = self.net, self.net.pretrained_cfg
        x = F.interpolate(images / 255, 64, mode='bilinear')
        maps = net.forward_features(normalize(x, stats['mean'], stats['std']))
        return net.forward_head(maps, pre_logits=True), net.forward_head(maps)


def _extractor(name: str, device: torch.device) -> Extractor:
    if name == 'pixels':
        return lambda images: (F.adaptive_avg_pool2d(images / 255, 4).flatten(1),)
    if name.startswith('timm/'):
        with refusing(f'Cannot load --scorer {name}. `--scorer pixels` needs no download'):
            return TimmExtractor(name.removeprefix('timm/')).to(device).eval()
    if name != 'inception':
        raise UserError(f'--scorer {name} is unknown. Use inception, timm/NAME or pixels.')
    try:
        outputs = ['2048', 'logits_unbiased']
        return FeatureExtractorInceptionV3('inception-v3-compat', outputs).to(device)
    except URLError as error:
        raise UserError(
            f"Cannot download Inception's weights ({error.reason}). `--scorer timm/NAME` and "
            '`--scorer pixels` work without them, but do not compare with published scores.'
        ) from error
