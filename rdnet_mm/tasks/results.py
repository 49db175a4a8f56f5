"""The truth and the prediction in a toolbox's data sample, as plain arrays."""

from itertools import chain, islice
from pathlib import Path
from typing import Any

import mmcv
import torch

from rdnet_mm.drawing.pictures import Labels, save_sheet


def truth(sample: Any) -> Labels:
    if 'gt_sem_seg' in sample:
        return Labels(pixels=sample.gt_sem_seg.data[0].cpu().numpy())
    if 'gt_instances' in sample:
        found = sample.gt_instances.cpu()
        masks = found.masks.to_ndarray().astype(bool) if 'masks' in found else None
        boxes = getattr(found.bboxes, 'tensor', found.bboxes)
        return Labels(classes=found.labels.numpy(), boxes=boxes.numpy(), masks=masks)
    return Labels(classes=sample.gt_label.cpu().numpy())


def prediction(sample: Any, min_score: float = 0.5, top: int = 1) -> Labels:
    if 'pred_sem_seg' in sample:
        return Labels(pixels=sample.pred_sem_seg.data[0].long().cpu().numpy())
    if 'pred_instances' in sample:
        found = sample.pred_instances[sample.pred_instances.scores >= min_score].cpu().numpy()
        return Labels(None, found.labels, found.bboxes, found.get('masks'), found.scores)
    scores, classes = sample.pred_score.float().cpu().topk(min(top, len(sample.pred_score)))
    return Labels(classes=classes.numpy(), scores=scores.numpy())


@torch.no_grad()
def draw_validation(runner: Any, path: Path, count: int = 6) -> None:
    """Save some validation images above their truth and the model's prediction."""
    runner.model.eval()
    loader = runner.val_dataloader
    stride = max(len(loader.dataset) // count, 1)  # spread out, since files are often sorted
    items = islice(range(0, len(loader.dataset), stride), count)
    batches = (loader.collate_fn([loader.dataset[i]]) for i in items)
    samples = list(chain.from_iterable(map(runner.model.val_step, batches)))
    rows = {
        'image': [Labels()] * len(samples),
        'truth': list(map(truth, samples)),
        'prediction': list(map(prediction, samples)),
    }
    images = [mmcv.imread(sample.img_path, channel_order='rgb') for sample in samples]
    save_sheet(path, images, rows, loader.dataset.metainfo['classes'])
