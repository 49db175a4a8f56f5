"""The `Task` for semantic segmentation."""

from typing import Any

import torch
from mmengine.config import Config
from mmengine.structures import PixelData

from rdnet_mm.cfg.walk import type_name
from rdnet_mm.data.labels import Labels
from rdnet_mm.tasks.base import Shape, Task
from rdnet_mm.tasks.seg.export import EXPORTER
from rdnet_mm.tasks.seg.inference import SegInference
from rdnet_mm.tasks.seg.recipe import RECIPE


def _crop_shape(cfg: Config) -> Shape:
    settings = cfg.model.get('data_preprocessor') or cfg.get('data_preprocessor') or {}
    height, width = settings.get('size') or (512, 512)
    return height, width


def _random_sample(shape: Shape, classes: int) -> Any:
    from mmseg.structures import SegDataSample

    return SegDataSample(gt_sem_seg=PixelData(data=torch.randint(classes, (1, *shape))))


def _add_loss_metric(loader: Any, metrics: list[Any]) -> None:
    """mmseg reports no validation loss."""
    by_type = {type_name(metric): metric for metric in metrics}
    iou = by_type.get('IoUMetric')
    if iou and not iou.get('format_only') and 'SegLossMetric' not in by_type:
        ignored = iou.get('ignore_index', 255)
        metrics.append({'type': 'mmseg.SegLossMetric', 'ignore_index': ignored})


def _keep_masks(cfg: Config, metrics: list[Any], out: str) -> None:
    if type_name(metrics[0]) == 'IoUMetric' and not metrics[0].get('format_only'):
        hook = {'type': 'SaveMasksHook', 'out_dir': out}
        cfg.custom_hooks = [*(cfg.get('custom_hooks') or ()), hook]
    else:  # the metric writes a benchmark's own format
        metrics[0].update(output_dir=out, keep_results=True)


TASK = Task(
    name='seg',
    toolbox='mmseg',
    title='Semantic segmentation',
    unit='Pixels',
    modules=('models.seg_heads', 'models.segmentor', 'tasks.seg.datasets', 'tasks.seg.metrics'),
    recipe=RECIPE,
    demo_goals={'mIoU': 80},
    paper_shape=lambda cfg: (512, 2048),
    input_shape=_crop_shape,
    min_classes=2,
    random_sample=_random_sample,
    truth=lambda sample: Labels(sample.gt_sem_seg.data[0].cpu().numpy()),
    prediction=lambda sample, *_: Labels(sample.pred_sem_seg.data[0].long().cpu().numpy()),
    fast_types={name: f'Fused{name}' for name in ('UPerHead', 'FCNHead', 'EncoderDecoder')},
    safe_types={'SegTTAModel': 'mmseg.AveragedSegTTA'},
    make_data_safe=_add_loss_metric,
    trial_metrics=('IoUMetric', 'SegLossMetric'),
    inference=SegInference(),
    tta_model=lambda cfg: {'type': 'SegTTAModel'},
    visualizer='SegLocalVisualizer',
    keep_predictions=_keep_masks,
    exporter=EXPORTER,
)
