"""mIoU against training time: the config that `new` writes, beside segmentation-models-pytorch.

    pip install segmentation-models-pytorch
    python -m benchmarks.time_to_accuracy CAMVID_DIR --out DIR

Both train a UPerNet from the same encoder weights on half-size CamVid, for the same steps of the
same number of crops, on one thread in bfloat16. One function scores both. SMP's learning rate is
the best of three on the first seed. Each run is kept in DIR, and is not repeated: after a
change to our recipe, delete DIR/ours_*.json.
"""

from argparse import ArgumentParser
from functools import cache, partial
from pathlib import Path

import cv2
import numpy as np
import torch
from matplotlib.figure import Figure
from mmengine.runner import Runner

from benchmarks.accuracy.runs import cached, new_config, train
from benchmarks.accuracy.smp import train_smp
from benchmarks.accuracy.street_scenes import VOID, mean_iou, shrink

ENCODER, SIZE, BATCH, EPOCHS, STEPS = 'resnet50d.ra2_in1k', 128, 4, 16, 160
SMP_LRS, SEEDS = (2.5e-4, 5e-4, 1e-3), range(3)
MARKS = [STEPS * quarter // 4 for quarter in (1, 2, 3, 4)]


def smp_curves(data: Path, out: Path) -> tuple[float, np.ndarray]:
    """SMP's best learning rate, and its (seeds, marks, 2) curves."""

    def curve(lr: float, seed: int) -> list[tuple[float, float]]:
        run = partial(train_smp, data, ENCODER, lr, seed, SIZE, BATCH, MARKS)
        return cached(out / f'smp_{lr:g}_seed{seed}.json', run)

    finals = {lr: curve(lr, SEEDS[0])[-1][1] for lr in SMP_LRS}
    print('SMP on the first seed:', ', '.join(f'{y:.1f} at {lr:g}' for lr, y in finals.items()))
    best = max(finals, key=finals.__getitem__)
    return best, np.array([curve(best, seed) for seed in SEEDS])


def our_curves(data: Path, out: Path) -> np.ndarray:
    flags = '--ignore-label', VOID, '--size', SIZE, '--epochs', EPOCHS
    config = cache(partial(new_config, data, out / 'ours.py', ENCODER, *flags))

    @torch.no_grad()
    def predict(runner: Runner, image: np.ndarray) -> np.ndarray:
        bgr = torch.from_numpy(image).permute(2, 0, 1).flip(0)
        with torch.autocast('cpu', torch.bfloat16):
            (sample,) = runner.model.eval().test_step({'inputs': [bgr]})
        return sample.pred_sem_seg.data[0].numpy()

    def run(seed: int) -> list[tuple[float, float]]:
        assert (config().total_batch, config().train_cfg.max_iters) == (BATCH, STEPS)
        return train(config(), seed, MARKS, lambda runner: mean_iou(data, partial(predict, runner)))

    return np.array([cached(out / f'ours_seed{seed}.json', partial(run, seed)) for seed in SEEDS])


def plot(path: Path, curves: dict[str, np.ndarray], goal: float) -> None:
    figure = Figure(figsize=(6.4, 3.6), layout='constrained')
    axes = figure.subplots()
    for name, runs in curves.items():
        (line,) = axes.plot(*runs.mean(0).T, marker='o', label=name)
        for run in runs:
            axes.plot(*run.T, color=line.get_color(), alpha=0.3, linewidth=0.8)
    axes.axhline(goal, color='grey', linestyle=':', label="SMP's final mIoU")
    axes.set(xlabel='CPU seconds of training', ylabel='Validation mIoU', xlim=(0, None))
    axes.set_title(f'UPerNet on half-size CamVid: {len(SEEDS)} seeds and their mean')
    axes.legend(loc='lower right')
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = ArgumentParser(description=__doc__.partition('\n')[0])
    parser.add_argument('camvid', type=Path, help='with train, trainannot, val and valannot')
    parser.add_argument('--out', type=Path, required=True)
    args = parser.parse_args()
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    data = shrink(args.camvid, args.out / 'camvid', 0.5)
    lr, smp = smp_curves(data, args.out)
    curves = {'rdnet-mm new': (ours := our_curves(data, args.out)), f'SMP at {lr:g}': smp}
    for name, runs in curves.items():
        seconds, scores = runs[:, -1].T
        each = ', '.join(f'{score:.1f}' for score in scores)
        print(f'{name}: {scores.mean():.1f} mIoU ({each}) in {seconds.mean():.0f} s')
    whole, goal = smp[:, -1].mean(0)
    reached = [seconds for seconds, score in ours.mean(0) if score >= goal]
    when = f'after {reached[0]:.0f} s, {reached[0] / whole:.0%} of its time' if reached else 'never'
    print(f"Our mean is first measured at or above SMP's final mIoU: {when}")
    plot(args.out / 'time_to_accuracy.png', curves, goal)


if __name__ == '__main__':
    main()
