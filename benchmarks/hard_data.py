"""Can a demo-sized model, in the config that `new` writes, learn what 8-bit photos would lose?

    python -m benchmarks.hard_data --out DIR [fifth_band] [low_bits] [small_objects]

Each case trains from random weights, scores on images that it did not train on, and leaves its
pictures in DIR/CASE/predicted.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import tifffile
from mmengine.config import Config

from rdnet_mm.cli import main as command
from rdnet_mm.nn import rdnet_channels

ARCH = {'stem_channels': 24, 'growth_rates': (12, 16, 24, 32), 'depths': (2, 2, 2, 1)}
WIDTH = 32
Random = np.random.Generator


def fifth_band(mask: np.ndarray, rng: Random) -> np.ndarray:
    """Four bands of noise, and a fifth in which the class is brighter."""
    pixels = rng.normal(2000, 300, (*mask.shape, 5))
    pixels[..., 4] += 600.0 * mask
    return pixels.astype(np.uint16)


def low_bits(mask: np.ndarray, rng: Random) -> np.ndarray:
    """Every pixel has the same high byte."""
    return (0x8000 + rng.integers(100, size=mask.shape) + 60 * mask).astype(np.uint16)


def write_masks(root: Path, paint: Callable[[np.ndarray, Random], np.ndarray]) -> None:
    rng = np.random.default_rng(0)
    for split, count in ('train', 24), ('val', 8):
        for kind in 'images', 'masks':
            (root / kind / split).mkdir(parents=True, exist_ok=True)
        for i in range(count):
            mask = np.zeros((64, 64), np.uint8)
            for _ in range(2):
                cv2.circle(mask, rng.integers(64, size=2).tolist(), int(rng.integers(9, 16)), 1, -1)
            tifffile.imwrite(root / f'images/{split}/{i}.tif', paint(mask, rng))
            cv2.imwrite(str(root / f'masks/{split}/{i}.png'), mask)


def write_small_objects(root: Path, side: int = 3000) -> None:
    """Forty red or blue discs, 10 pixels across, on a blotchy ground. The labels are YOLO's."""
    rng = np.random.default_rng(0)
    for split, count in ('train', 6), ('val', 2):
        for kind in 'images', 'labels':
            (root / kind / split).mkdir(parents=True, exist_ok=True)
        for i in range(count):
            image = cv2.resize(rng.integers(70, 150, (150, 150, 3), np.uint8), (side, side))
            rows = []
            for label, (x, y) in zip([0, 1] * 20, rng.integers(5, side - 5, (40, 2)), strict=True):
                colour = (230, 60, 60) if label else (60, 60, 230)
                cv2.circle(image, (2 * x - 1, 2 * y - 1), 9, colour, -1, shift=1)
                rows.append(f'{label} {x / side} {y / side} {10 / side} {10 / side}\n')
            cv2.imwrite(str(root / f'images/{split}/{i}.bmp'), image)
            (root / f'labels/{split}/{i}.txt').write_text(''.join(rows))
    (root / 'data.yaml').write_text('train: images/train\nval: images/val\nnames: [red, blue]\n')


class Case(NamedTuple):
    write: Callable[[Path], None]
    steps: int
    metric: str


CASES = {
    'fifth_band': Case(lambda root: write_masks(root, fifth_band), 200, 'mIoU'),
    'low_bits': Case(lambda root: write_masks(root, low_bits), 200, 'mIoU'),
    'small_objects': Case(write_small_objects, 600, 'coco/bbox_mAP_50'),
}


def shrink(cfg: Config) -> None:
    """Narrow the model to the demos' size, and raise the learning rate for random weights."""
    model, widths = cfg.model, list(rdnet_channels(ARCH))
    model.backbone.update(arch=ARCH, init_cfg=None, layer_scale_init_value=1.0)
    if 'decode_head' in model:
        model.decode_head.update(in_channels=widths, channels=WIDTH)
        model.auxiliary_head = None
    else:
        model.neck.update(in_channels=widths, out_channels=WIDTH)
        model.rpn_head.update(in_channels=WIDTH, feat_channels=WIDTH)
        model.roi_head.bbox_roi_extractor.out_channels = WIDTH
        model.roi_head.bbox_head.update(in_channels=WIDTH, fc_out_channels=128)
        model.train_cfg.rcnn.sampler.num = 32
        cfg.train_dataloader.dataset.pipeline[1].crop_size = 192, 192
        cfg.total_batch = cfg.train_dataloader.batch_size = 4
        for proposals in model.train_cfg.rpn_proposal, model.test_cfg.rpn:
            proposals.update(nms_pre=100, max_per_img=50)
    cfg.optim_wrapper = {'optimizer': {'type': 'AdamW', 'lr': 2e-3}}
    for split in 'train', 'val', 'test':
        cfg[f'{split}_dataloader'].update(num_workers=0, persistent_workers=False)
    cfg.randomness = {'seed': 0}


def learn(name: str, out: Path) -> float:
    """Run a case through `new`, `train`, `test` and `predict`, and return its score."""

    def run(*args: Any) -> None:
        command(list(map(str, args)))

    case, data, config, work = CASES[name], out / 'data', out / 'small.py', out / 'run'
    case.write(data)
    run('new', data, '--out', out / 'new.py')
    shrink(cfg := Config.fromfile(out / 'new.py'))
    cfg.dump(config)
    run('train', config, '--work-dir', work, '--max-iters', case.steps, '--no-validate')
    scores = '--out', out / 'scores.json', '--out-item', 'metrics'
    run('test', config, work, '--work-dir', out / 'tested', *scores)
    run('predict', config, work, *sorted(data.glob('images/val/*'))[:2], '--out', out / 'predicted')
    return json.loads((out / 'scores.json').read_text())[case.metric]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('cases', nargs='*', help=f'default: {" ".join(CASES)}')
    parser.add_argument('--out', type=Path, required=True)
    args = parser.parse_args()
    scores = {name: learn(name, args.out / name) for name in args.cases or CASES}
    for name, score in scores.items():
        print(f'{name}: {CASES[name].metric} {score:.4g}')


if __name__ == '__main__':
    main()
