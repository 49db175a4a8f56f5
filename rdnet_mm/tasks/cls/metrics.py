"""Metrics for the classifiers."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmengine.evaluator import BaseMetric
from mmengine.logging import print_log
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


@METRICS.register_module()
class ClassReport(BaseMetric):
    """Logs each class's recall and precision, and gives the cross-entropy of the scores."""

    def process(self, data_batch: Any, data_samples: Sequence[Mapping[str, Any]]) -> None:
        for sample in data_samples:
            label, scores = int(sample['gt_label']), sample['pred_score'].float()
            loss = -scores[label].clamp(min=torch.finfo().tiny).log()
            self.results.append((label, int(scores.argmax()), float(loss)))

    def compute_metrics(self, results: list[tuple[int, int, float]]) -> dict[str, float]:
        images = Counter(label for label, _, _ in results)
        guesses = Counter(guess for _, guess, _ in results)
        hits = Counter(label for label, guess, _ in results if label == guess)
        names = dict(enumerate((self.dataset_meta or {}).get('classes') or ()))
        rows = [
            f'{images[i]:8} {hits[i] / images[i]:7.1%} {hits[i] / max(guesses[i], 1):10.1%}  '
            f'{names.get(i, i)}'
            for i in sorted(images)
        ]
        header = 'Results by class:\n  images  recall  precision  class'
        print_log('\n'.join([header, *rows]), logger='current')
        return {'loss': sum(loss for _, _, loss in results) / len(results)}
