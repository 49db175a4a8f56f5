"""Renumber the labels of any task's samples as they are loaded."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass
class LoadRelabelled:
    """A pipeline's first step, which turns a sample's label i into `labels[i]`."""

    labels: Sequence[int]

    def __call__(self, results: dict[str, Any]) -> dict[str, Any]:
        if 'gt_label' in results:
            results['gt_label'] = np.take(self.labels, results['gt_label']).tolist()
        for instance in results.get('instances', ()):
            instance['bbox_label'] = self.labels[instance['bbox_label']]
        if results.get('seg_map_path'):  # the step that reads the mask applies `label_map`
            new = dict(enumerate(self.labels))
            before = results.get('label_map') or {label: label for label in new}
            results['label_map'] = {value: new.get(old, old) for value, old in before.items()}
        return results
