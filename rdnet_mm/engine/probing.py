"""Run a trained model over its test set, and collect what the analyses need."""

from collections.abc import Iterator
from math import ceil
from typing import Any

import torch
from mmengine.config import Config
from mmengine.registry import DefaultScope
from mmengine.runner import Runner
from torch import Tensor
from tqdm import tqdm

from rdnet_mm.analysis.diversity import raw_margins
from rdnet_mm.engine.building import trained_model
from rdnet_mm.engine.configs import type_name
from rdnet_mm.engine.overrides import set_loader_defaults
from rdnet_mm.engine.preflight import check_files
from rdnet_mm.errors import UserError


def test_loader(cfg: Config) -> Any:
    check_files(cfg, ['test'])
    set_loader_defaults(cfg)
    with DefaultScope.overwrite_default_scope(cfg.get('default_scope')):
        return Runner.build_dataloader(cfg.test_dataloader)


def labelled_batches(model: Any, loader: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """A classifier's normalised images and their labels."""
    for batch in tqdm(loader, unit='batch', disable=None):
        data = model.data_preprocessor(batch)
        yield data['inputs'], torch.cat([sample.gt_label for sample in data['data_samples']])


@torch.no_grad()
def subnet_outputs(cfg: Config, checkpoint: str, points: int) -> tuple[Tensor, float, Tensor]:
    """Each image's raw margins, the ensemble's top-1, and the features of about `points` images."""
    if type_name(cfg.model.get('head') or {}) != 'LCFHead':
        raise UserError('This analysis is of the sub-networks of an LCFHead. The config has none.')
    loader = test_loader(cfg)
    model = trained_model(cfg, checkpoint)
    stride, seen, right = ceil(len(loader.dataset) / points), 0, 0
    margins, kept = [], []
    for images, labels in labelled_batches(model, loader):
        features = model.head.subnets.features(model.extract_feat(images)[-1])
        logits = model.head.subnets.fc(features)
        margins.append(raw_margins(logits, labels).cpu())
        kept.append(features[-seen % stride :: stride].to('cpu', copy=True))
        right += int((logits.mean(dim=1).argmax(dim=1) == labels).sum())
        seen += len(labels)
    return torch.cat(margins), 100 * right / seen, torch.cat(kept)
