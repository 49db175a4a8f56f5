"""Time what else a user waits for, ours beside stock, on the first images of COCO and ADE20K.

DATA holds `coco/`, `ade/ADEChallengeData2016/` and `cifar10/` (a folder per class), however small.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from copy import deepcopy
from functools import partial
from pathlib import Path

import numpy as np
import torch
from mmengine.config import Config
from mmengine.registry import init_default_scope
from mmengine.runner import Runner
from PIL import Image

from benchmarks.speed import DEVICE, MASK_RCNN, UPERNET, stock_config
from rdnet_mm.analysis import cost
from rdnet_mm.cfg import overrides
from rdnet_mm.cli.common import build_runner, load_config
from rdnet_mm.compat.noise import quiet
from rdnet_mm.data.inputs import find_images
from rdnet_mm.data.shapes import write_dataset
from rdnet_mm.engine.build import model_of, with_stock_parts
from rdnet_mm.engine.options import enable_tta, set_loader_defaults
from rdnet_mm.engine.prediction_files import save_predictions
from rdnet_mm.engine.predictor import Predictor

RDNET_MM = sys.executable, '-m', 'rdnet_mm'
TASKS = {
    'segmentation': (UPERNET, 'ade/ADEChallengeData2016'),
    'detection': (MASK_RCNN, 'coco'),
    'classification': ('rdnet_t_in1k', 'cifar10'),
}
STOCK_TRAIN = """
import sys
from mmengine import Config, runner
from rdnet_mm.compat import patch_all; patch_all()  # without which no toolbox imports
runner.Runner.from_cfg(Config.fromfile(sys.argv[1])).train()
"""
# Linux starts a child's peak memory at its parent's, so a small process must do the starting.
MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def row(name, stock, ours):
    before = f'{stock:.3g}' if stock else ''
    ratio = f'{stock / ours:.2f}×' if stock else ''
    print(f'| {name} | {before} | {ours:.3g} | {ratio} |', file=sys.__stdout__, flush=True)


def timed(*works, repeats=3):
    return cost.median_seconds(works, DEVICE, repeats)


def command(*arguments):
    """The seconds that a process takes, and its peak resident GB."""
    launcher = sys.executable, '-c', MEASURE, *map(str, arguments)
    seconds, kibibytes = map(float, subprocess.check_output(launcher).split())
    return seconds, kibibytes * 1024 / 1e9


def start_up(*arguments):
    """Run a training command up to the last line that it logs before its first step."""
    options = dict(stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    with subprocess.Popen(map(str, arguments), **options) as child:
        assert any('Checkpoints will be saved' in line for line in child.stdout), arguments
        child.kill()


def configs(task, data, folder):
    """Stock's and ours, with no workers, so that the loading itself is timed."""
    name, root = TASKS[task]
    ours = load_config(name, ['model.backbone.init_cfg=None', f'work_dir={folder}/run'])
    overrides.set_data_root(ours, str(data / root))
    for loader in (ours.train_dataloader, ours.val_dataloader, ours.test_dataloader):
        loader.update(num_workers=0, batch_size=min(loader.batch_size, 2))
        if task == 'classification':
            loader.dataset.update(type='CustomDataset', data_prefix=loader.dataset.pop('split'))
    set_loader_defaults(ours)
    ours.total_batch = 2
    stock = deepcopy(ours) if task == 'classification' else stock_config(ours)
    stock.pop('runner_type')
    for step in stock.train_dataloader.dataset.pipeline:
        step.type = step.type.replace('FastRandomCrop', 'RandomCrop')
    return stock, ours


def runner_waits(task, data, folder):
    stock, ours = configs(task, data, folder)
    if task != 'classification':
        stock.pop('custom_imports')
        stock.dump(folder / 'stock.py')
        ours.dump(folder / 'ours.py')
        starts = (
            partial(start_up, sys.executable, '-c', STOCK_TRAIN, folder / 'stock.py'),
            partial(start_up, *RDNET_MM, 'train', folder / 'ours.py'),
        )
        row(f'Start-up to the first step, {task}', *timed(*starts))
    runners = Runner.from_cfg(stock), build_runner(ours, ['train'])

    def load(runner):
        dataset = runner.train_dataloader.dataset
        np.random.seed(0)
        return [dataset[i % len(dataset)] and None for i in range(40)]

    row(f'Loading 40 training images, {task}', *timed(*(partial(load, r) for r in runners)))
    if task == 'segmentation':
        for runner in runners:
            runner.optim_wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
            for parameter in runner.model.parameters():
                parameter.grad = torch.zeros_like(parameter)
            runner.optim_wrapper.step()
        save = (
            partial(r.save_checkpoint, str(folder), 'w.pth', save_param_scheduler=False)
            for r in runners
        )
        row('Saving UperNet-T with its optimizer', *timed(*save))
    if task == 'detection':
        sample = runners[1].val_dataloader.dataset[0]
        runners[1].model.eval()
        with torch.no_grad():
            (found,) = runners[1].model.val_step({key: [value] for key, value in sample.items()})

        def score(runner):
            for index in range(20):
                found.set_metainfo(
                    dict(img_id=runner.val_dataloader.dataset.get_data_info(index)['img_id'])
                )
                runner.val_evaluator.process([found])
            runner.val_evaluator.evaluate(20)

        row('Scoring boxes and masks of 20 images', *timed(*(partial(score, r) for r in runners)))

        def paste(runner):
            boxes, labels = found.pred_instances.bboxes, found.pred_instances.labels
            logits = torch.randn(len(boxes), 80, 28, 28, device=DEVICE)
            head, settings = runner.model.roi_head.mask_head, runner.model.roi_head.test_cfg
            head._predict_by_feat_single(logits, boxes, labels, found.metainfo, settings)

        name = f'Pasting {len(found.pred_instances)} masks'
        row(name, *timed(*(partial(paste, r) for r in runners)))


def multi_scale(data, folder):
    def test(cfg):
        cfg.tta_pipeline[1].transforms[0] = cfg.tta_pipeline[1].transforms[0][:3]
        enable_tta(cfg)
        cfg.test_dataloader.dataset.indices = 1
        runner = Runner.from_cfg(cfg)
        start = time.perf_counter()
        runner.test()
        return time.perf_counter() - start

    row('One image at 3 scales with flips', *map(test, configs('segmentation', data, folder)))


def huge_image(folder):
    for kind, image in (
        ('images', Image.effect_noise((6000, 4000), 60).convert('RGB')),
        ('annotations', Image.new('L', (6000, 4000), 3)),
    ):
        (folder / 'huge' / kind / 'validation').mkdir(parents=True)
        image.save(
            folder / 'huge' / kind / 'validation' / ('a.jpg' if kind == 'images' else 'a.png')
        )
    torch.save(model_of(load_config(UPERNET)).state_dict(), weights := folder / 'weights.pth')
    flags = '--data-root', folder / 'huge', '--work-dir', folder / 'run'
    seconds, peak = command(*RDNET_MM, 'test', UPERNET, weights, *flags)
    row(f'`test` on 4000×6000 with 150 classes (peak {peak:.1f} GB)', None, seconds)


def predicting(task, data, folder):
    from mmdet.apis import DetInferencer
    from mmpretrain import ImageClassificationInferencer
    from mmseg.apis import MMSegInferencer

    cfg, count = load_config(TASKS[task][0]), {'classification': 32}.get(task, 3)
    images, weights = find_images([data / 'coco/val2017'])[:count], str(folder / 'weights.pth')
    torch.save(model_of(cfg).state_dict(), weights)
    stock = Config(with_stock_parts(cfg).to_dict())
    inferencer, out = {
        'segmentation': (MMSegInferencer, dict(out_dir=str(folder))),
        'detection': (DetInferencer, dict(out_dir=str(folder), no_save_pred=False)),
        'classification': (ImageClassificationInferencer, dict(show_dir=str(folder))),
    }[task]
    init_default_scope(cfg.default_scope)
    theirs, ours = inferencer(stock, weights), Predictor(cfg, weights)
    works = (
        lambda: theirs(list(map(str, images)), **out),
        lambda: save_predictions(ours, images, folder / 'ours'),
    )
    row(f'Predicting and drawing {count} images, {task}', *timed(*works, repeats=1))


def own_data(folder):
    for count in 2000, 20_000:
        write_dataset('seg', root := folder / f'data{count}', train=count, val=0)
        config = folder / f'new{count}.py'
        for name, arguments in ('new', (root, '--out', config)), ('check', (config,)):
            seconds, peak = command(*RDNET_MM, name, *arguments)
            row(f'`{name}` on {count:,} images with masks (peak {peak:.2f} GB)', None, seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('data', metavar='DATA', type=Path)
    parser.add_argument('words', nargs='*', help='run only these: runner, tta, huge, predict, new')
    args = parser.parse_args()
    print(f'{cost.hardware(DEVICE)}\n\n| Seconds | Stock | Ours | Speed |\n' + '|---' * 4 + '|')
    row('`rdnet-mm train --help`', None, command(*RDNET_MM, 'train', '--help')[0])
    with tempfile.TemporaryDirectory() as temporary, quiet():
        where = args.data.absolute(), Path(temporary)
        parts = {
            'runner': lambda: [runner_waits(task, *where) for task in TASKS],
            'tta': lambda: multi_scale(*where),
            'huge': lambda: huge_image(where[1]),
            'predict': lambda: [predicting(task, *where) for task in TASKS],
            'new': lambda: own_data(where[1]),
        }
        for word in args.words or parts:
            parts[word]()


if __name__ == '__main__':
    main()
