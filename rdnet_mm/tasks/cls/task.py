"""The `Task` for image classification."""

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.config import Config
from mmengine.device import get_device

from rdnet_mm.cfg.walk import nodes, type_name
from rdnet_mm.data.labels import Labels
from rdnet_mm.tasks.base import Shape, Task
from rdnet_mm.tasks.cls.export import EXPORTER
from rdnet_mm.tasks.cls.recipe import RECIPE


def _crop_shape(cfg: Config) -> Shape:
    """The size of the last step that fixes one: a crop, or a resize that ignores the ratio."""
    for split in 'test', 'train':
        for step in reversed(list(nodes(cfg.get(f'{split}_dataloader')))):
            stretches = type_name(step) == 'Resize' and not step.get('keep_ratio')
            if size := step.get('crop_size') or (stretches and step.get('scale')):
                return (size, size) if isinstance(size, int) else (size[1], size[0])
    return 224, 224


def _random_sample(shape: Shape, classes: int) -> Any:
    from mmpretrain.structures import DataSample

    return DataSample().set_gt_label(torch.randint(classes, (1,)))


def _prediction(sample: Any, min_score: float, top: int) -> Labels:
    probabilities = sample.pred_score.float().cpu()
    scores, classes = probabilities.topk(min(top, len(probabilities)))
    return Labels(None, classes.numpy(), scores=scores.numpy(), probabilities=probabilities.numpy())


def _add_class_report(loader: Any, metrics: list[Any]) -> None:
    """mmpretrain's `Accuracy` reports neither the loss nor the results of each class."""
    types = set(map(type_name, metrics))
    if 'Accuracy' in types and 'ClassReport' not in types:
        metrics.append({'type': 'mmpretrain.ClassReport'})


def _top_classes(labels: Any, ids: Sequence[int], names: Sequence[str]) -> list[Any]:
    scored = zip(labels.classes.tolist(), labels.scores.tolist(), strict=True)
    return [{'top': [{'label': i, 'class': names[i], 'score': score} for i, score in scored]}]


TASK = Task(
    name='cls',
    toolbox='mmpretrain',
    title='Classification',
    unit='Images',
    modules=(
        *('models.backbones', 'models.timm_backbone', 'models.lcf', 'models.hub'),
        *(f'tasks.cls.{name}' for name in ('transforms', 'datasets', 'metrics', 'timm_recipe')),
    ),
    recipe=RECIPE,
    demo_goals={'accuracy/top1': 90},
    dense=False,
    paper_shape=_crop_shape,
    input_shape=_crop_shape,
    random_sample=_random_sample,
    truth=lambda sample: Labels(classes=sample.gt_label.cpu().numpy()),
    prediction=_prediction,
    make_data_safe=_add_class_report,
    loader_defaults=lambda: {
        'collate_fn': {'type': 'default_collate'},
        'pin_memory': get_device() != 'cpu',
        'persistent_workers': True,
    },
    trial_metrics=('Accuracy', 'SingleLabelMetric', 'ClassReport', 'DiversityMetric'),
    tta_model=lambda cfg: {'type': 'AverageClsScoreTTA'},
    visualizer='UniversalVisualizer',
    predict_batch=(16, 16),
    json_entries=_top_classes,
    exporter=EXPORTER,
)
