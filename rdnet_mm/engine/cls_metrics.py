"""Metrics for the classifiers."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmengine.evaluator import BaseMetric
from mmpretrain.registry import METRICS

from rdnet_mm.analysis.diversity import diversity, raw_margins
from rdnet_mm.errors import UserError


@METRICS.register_module()
class DiversityMetric(BaseMetric):
    """The strength and correlation of `LCFHead`'s sub-networks, and the accuracy of each."""

    default_prefix = 'subnets'

    def process(self, data_batch: Any, data_samples: Sequence[Mapping[str, Any]]) -> None:
        if 'subnet_logits' not in data_samples[0]:
            raise UserError('DiversityMetric needs a model with an LCFHead.')
        logits = torch.stack([sample['subnet_logits'] for sample in data_samples])
        labels = torch.cat([sample['gt_label'] for sample in data_samples])
        # One result for each sample, so that mmengine can drop those that pad the last ranks.
        self.results.extend(raw_margins(logits, labels).tolist())

    def compute_metrics(self, results: list[list[int]]) -> dict[str, float]:
        return diversity(torch.tensor(results))
