"""The recipe that `new` writes, beside the untuned one of earlier releases, from real weights.

    python -m benchmarks.defaults DATA_DIR --out DIR [--cases NAME ...]

DATA_DIR holds `cifar10` as class folders, and `coco` and `camvid`. Both recipes get the same
data, batch, steps and seeds, on one thread in bfloat16. Each run is kept in DIR, and not repeated,
so use a new DIR after a change to the recipe.
"""

from argparse import ArgumentParser
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config

from benchmarks.accuracy.runs import Curve, cached, new_config, train
from benchmarks.accuracy.slices import few_images, small_people
from benchmarks.accuracy.street_scenes import VOID, shrink

RECIPES = 'untuned', 'tuned'
#: A detector at half the width and with fewer proposals, which a CPU can train.
CHEAP_DETECTOR = {
    'model.neck.out_channels': 128,
    'model.rpn_head': {'in_channels': 128, 'feat_channels': 128},
    'model.roi_head.bbox_roi_extractor.out_channels': 128,
    'model.roi_head.bbox_head': {'in_channels': 128, 'fc_out_channels': 512},
    'model.train_cfg.rcnn.sampler.num': 64,
    'model.train_cfg.rpn_proposal': {'nms_pre': 500, 'max_per_img': 300},
    'model.test_cfg.rpn': {'nms_pre': 300, 'max_per_img': 200},
}


@dataclass
class Case:
    #: Given DATA_DIR and a new folder, writes the data set there.
    prepare: Callable[[Path, Path], Path]
    flags: tuple[Any, ...]
    metric: str
    #: What the metric is multiplied by to give percent.
    unit: float = 1
    backbone: str = 'resnet18.a1_in1k'
    #: Settings for both recipes.
    options: Mapping[str, Any] = field(default_factory=dict)


def _cifar(data: Path, out: Path) -> Path:
    return few_images(data / 'cifar10', out, 20)


CASES = {
    'cls': Case(_cifar, ('--epochs', 8), 'accuracy/top1'),
    'cls_full_length': Case(_cifar, (), 'accuracy/top1'),
    'cls_convnext': Case(
        _cifar, ('--epochs', 4), 'accuracy/top1', backbone='convnext_tiny.fb_in1k'
    ),
    'det': Case(
        lambda data, out: small_people(data / 'coco', out, 0.25),
        ('--epochs', 20),
        'coco/bbox_mAP_50',
        unit=100,
        options=CHEAP_DETECTOR,
    ),
    'seg_camvid': Case(
        lambda data, out: shrink(data / 'camvid', out, 0.5),
        ('--ignore-label', VOID, '--size', 96, '--epochs', 10),
        'mIoU',
    ),
    'seg': Case(
        lambda data, out: small_people(data / 'coco', out, 0.25, as_masks=True),
        ('--size', 96, '--epochs', 10, '--scale', 'fit'),
        'mIoU',
    ),
}


def untune(cfg: Config) -> None:
    """Put back what earlier releases wrote."""
    cfg.optim_wrapper.optimizer.lr = 1e-4
    cfg.optim_wrapper.paramwise_cfg = {'decay_rate': 0.9}
    if 'decode_head' in cfg.model:
        for name, channels, weight in ('decode_head', 512, 1.0), ('auxiliary_head', 256, 0.4):
            head = cfg.model[name]
            del head['init_cfg']
            head.channels = channels
            head.loss_decode = {'type': 'CrossEntropyLoss', 'loss_weight': weight}
        cfg.model.backbone.drop_path_rate = 0.1
        *_, resize, _, _, _ = pipeline = cfg.train_dataloader.dataset.pipeline
        resize.ratio_range = 0.5, 2.0
        pipeline.insert(-1, {'type': 'PhotoMetricDistortion'})


def compare(name: str, data: Path, out: Path, seeds: int) -> None:
    case = CASES[name]

    @cache
    def config() -> Config:
        folder = case.prepare(data, out / name)
        cfg = new_config(folder, out / f'{name}.py', case.backbone, *case.flags)
        cfg.merge_from_dict(dict(case.options))
        return cfg

    def run(recipe: str, seed: int) -> Curve:
        cfg = deepcopy(config())
        if recipe == 'untuned':
            untune(cfg)
        end = [cfg.train_cfg.max_iters]
        return train(cfg, seed, end, lambda runner: runner.val_loop.run()[case.metric] * case.unit)

    runs = [
        [cached(out / f'{name}_{r}_seed{s}.json', partial(run, r, s))[-1] for r in RECIPES]
        for s in range(seeds)
    ]
    for recipe, seconds, scores in zip(RECIPES, *np.transpose(runs), strict=True):
        each = ', '.join(f'{score:.1f}' for score in scores)
        result = f'{scores.mean():.1f} {case.metric} ({each})'
        print(f'{name}, {recipe}: {result} in {seconds.mean():.0f} s')


def main() -> None:
    parser = ArgumentParser(description=__doc__.partition('\n')[0])
    parser.add_argument('data', type=Path)
    parser.add_argument('--out', type=Path, required=True)
    parser.add_argument('--cases', nargs='+', choices=CASES, default=list(CASES))
    parser.add_argument('--seeds', type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    args.out.mkdir(parents=True, exist_ok=True)
    for name in args.cases:
        compare(name, args.data, args.out, args.seeds)


if __name__ == '__main__':
    main()
