"""segmentation-models-pytorch's UPerNet, in the loop that a careful user would write for it."""

import time
from collections.abc import Iterator
from itertools import islice, product
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.accuracy.street_scenes import CLASSES, VOID, mean_iou, read_pair

MEAN, STD = np.float32([123.675, 116.28, 103.53]), np.float32([58.395, 57.12, 57.375])


def train_smp(
    root: Path, encoder: str, lr: float, seed: int, size: int, batch: int, marks: list[int]
) -> list[tuple[float, float]]:
    """Train for `marks[-1]` steps. Returns the training CPU seconds and the mIoU at each mark."""
    import segmentation_models_pytorch as smp

    torch.manual_seed(seed)
    model = smp.UPerNet(f'tu-{encoder}', encoder_weights=True, classes=len(CLASSES))
    model.to(memory_format=torch.channels_last)
    dice = smp.losses.DiceLoss('multiclass', ignore_index=VOID)
    optimizer = torch.optim.AdamW(model.parameters(), lr, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, lr, marks[-1], pct_start=0.05, cycle_momentum=False
    )
    crops = _crops(root, size, np.random.default_rng(seed))
    curve, seconds = [], 0.0
    for step in range(1, marks[-1] + 1):
        start = time.process_time()
        images, masks = map(np.stack, zip(*islice(crops, batch), strict=True))
        logits, truth = _logits(model.train(), images), torch.from_numpy(masks).long()
        loss = F.cross_entropy(logits, truth, ignore_index=VOID) + dice(logits, truth)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        seconds += time.process_time() - start
        if step in marks:
            curve.append((seconds, mean_iou(root, lambda image: _predict(model, image, size))))
    return curve


def _crops(root: Path, size: int, rng: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Randomly scaled, cropped and flipped samples, one epoch after another."""
    while True:
        for path in rng.permutation(sorted((root / 'train').glob('*.png'))):
            image, mask = read_pair(path)
            factor = max(rng.uniform(0.75, 1.5), size / min(mask.shape))
            image = cv2.resize(image, None, fx=factor, fy=factor)
            mask = cv2.resize(mask, image.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
            top, left = rng.integers(np.array(mask.shape) - size + 1)
            window, flip = np.s_[top : top + size, left : left + size], rng.choice([1, -1])
            yield image[window][:, ::flip], mask[window][:, ::flip]


def _logits(model: Any, images: np.ndarray) -> Tensor:
    """(N, classes, H, W) logits for (N, H, W, 3) RGB images."""
    with torch.autocast('cpu', torch.bfloat16):
        return (
            model(torch.from_numpy((images - MEAN) / STD).permute(0, 3, 1, 2)).float().contiguous()
        )


@torch.no_grad()
def _predict(model: Any, image: np.ndarray, size: int) -> np.ndarray:
    """Sliding windows, as our configs use. They give SMP about 3 mIoU more than whole images."""
    starts = ([*range(0, side - size, size * 2 // 3), side - size] for side in image.shape[:2])
    windows = [np.s_[y : y + size, x : x + size] for y, x in product(*starts)]
    total = torch.zeros(*image.shape[:2], len(CLASSES))
    crops = np.stack([image[window] for window in windows])
    for window, logits in zip(windows, _logits(model.eval(), crops), strict=True):
        total[window] += logits.permute(1, 2, 0)
    return total.argmax(2).numpy()
