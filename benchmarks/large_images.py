"""The peak memory of `predict` and `test` on one large image, and the time of validating it.

Each case runs the real command in a process of its own. The networks are a single strided layer
before the usual heads, since a network's own memory depends on the tile and not on the image.
"""

import json
import os
import resource
import subprocess
import sys
import time
from argparse import ArgumentParser
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
import torch
from mmengine.config import Config
from mmengine.registry import MODELS, RUNNERS

import rdnet_mm.plugin  # noqa: F401
from rdnet_mm.cli import main as command
from rdnet_mm.engine.build import model_of
from rdnet_mm.weights.zoo import CONFIG_DIR

TILES = dict(crop_size=(1024, 1024), stride=(960, 960))
CASES = 'seg', 'det', 'seg-fit', 'det-fit', 'det-fit-test', 'validation'


@MODELS.register_module(force=True)
class Patches(torch.nn.Module):
    def __init__(self, stride, levels):
        super().__init__()
        self.conv, self.stride, self.levels = torch.nn.Conv2d(3, 8, 1), stride, levels

    def forward(self, images):
        x = self.conv(images[..., :: self.stride, :: self.stride])
        return [x[..., :: 2**level, :: 2**level] for level in range(self.levels)]


def segmentor(classes):
    cfg = Config.fromfile(CONFIG_DIR / 'demo/seg.py')
    head = dict(type='FCNHead', in_channels=8, channels=8, num_convs=0, concat_input=False)
    cfg.model.backbone, cfg.model.auxiliary_head = dict(type='Patches', stride=4, levels=1), None
    cfg.model.decode_head = dict(head, num_classes=classes)
    cfg.model.test_cfg = dict(TILES, mode='slide')
    prefix = dict(img_path='images', seg_map_path='masks')
    names = dict(classes=list(map(str, range(classes))))
    dataset = dict(data_root='.', data_prefix=prefix, img_suffix='.jpg', metainfo=names)
    for loader in cfg.val_dataloader, cfg.test_dataloader:
        loader.dataset.update(dataset)
    return cfg


def detector(tiled):
    """A Mask R-CNN that gives 100 masks for each tile, or for the whole image."""
    cfg = Config.fromfile(CONFIG_DIR / 'demo/det.py')
    model, heads = cfg.model, cfg.model.roi_head
    model.backbone = dict(type='Patches', stride=16, levels=3)
    model.neck.update(in_channels=[8] * 3, out_channels=8, num_outs=3)
    model.rpn_head.update(in_channels=8, feat_channels=8)
    model.rpn_head.anchor_generator.strides = [16, 32, 64]
    for extractor in heads.bbox_roi_extractor, heads.mask_roi_extractor:
        extractor.update(out_channels=8, featmap_strides=[16, 32, 64])
    heads.bbox_head.in_channels = 8
    heads.mask_head.update(in_channels=8, conv_out_channels=8, num_convs=1)
    model.test_cfg.rcnn.update(max_per_img=100, score_thr=0)
    dataset = cfg.test_dataloader.dataset
    dataset.update(data_root='.', ann_file='labels.json', data_prefix=dict(img='images'))
    cfg.test_evaluator.ann_file = 'labels.json'
    del dataset.pipeline[1]
    if tiled:
        model.test_cfg.tiles = TILES
    return cfg


def write_data(height, width):
    """A JPEG of coloured blocks, with a mask and with 100 outlined objects."""
    rng = np.random.default_rng(0)
    for folder, name, bands in ('images', 'a.jpg', 3), ('masks', 'a.png', 1):
        blocks = rng.integers(0, 256 if bands == 3 else 4, (60, 60, bands), np.uint8)
        Path(folder).mkdir()
        pixels = cv2.resize(blocks, (width, height), interpolation=cv2.INTER_NEAREST)
        cv2.imwrite(f'{folder}/{name}', pixels)
    objects = [
        dict(id=i, bbox=[x, y, 50, 50], segmentation=[[x, y, x + 50, y, x, y + 50]], area=1250)
        for i, (x, y) in enumerate(rng.integers(0, (width - 50, height - 50), (100, 2)).tolist(), 1)
    ]
    labels = dict(
        images=[dict(id=1, file_name='a.jpg', height=height, width=width)],
        annotations=[dict(found, image_id=1, category_id=1, iscrowd=0) for found in objects],
        categories=[dict(id=i, name=n) for i, n in enumerate(('disc', 'square', 'triangle'), 1)],
    )
    Path('labels.json').write_text(json.dumps(labels))


def write_model(case, classes):
    fits = 'fit' in case
    cfg = detector(tiled=not fits) if case.startswith('det') else segmentor(classes)
    if fits:
        resize = dict(type='Resize', scale=(1333, 800), keep_ratio=True)
        cfg.test_dataloader.dataset.pipeline.insert(1, resize)
    cfg.val_dataloader = cfg.test_dataloader
    torch.manual_seed(0)
    torch.save(model_of(cfg).state_dict(), 'model.pth')
    cfg.dump('model.py')


def validation_and_test(repeats=3):
    cfg = Config.fromfile('model.py')
    cfg.update(work_dir='run', load_from='model.pth', log_level='ERROR')
    cfg.default_hooks.checkpoint = None
    runner = RUNNERS.build(cfg)
    seconds = {'val': [], 'test': []}
    for name in [*seconds] * repeats:
        start = time.process_time()
        getattr(runner, name)()
        seconds[name].append(time.process_time() - start)
    return f'validation {min(seconds["val"]):.1f} s, test {min(seconds["test"]):.1f} s of CPU time'


def measure(case, height, width):
    """In the case's own process. The peak includes Python, torch and the toolboxes."""
    if case == 'validation':
        return validation_and_test()
    if case.endswith('test'):
        command(['test', 'model.py', 'model.pth', '--work-dir', 'run'])
    else:
        command(['predict', 'model.py', 'model.pth', 'images', '--out', f'results-{case}'])
    usage, image = resource.getrusage(resource.RUSAGE_SELF), 3 * height * width / 1e9
    peak = usage.ru_maxrss * (1 if sys.platform == 'darwin' else 1024) / 1e9
    seconds = usage.ru_utime + usage.ru_stime
    return f'peak {peak:.2f} GB, {peak - image:.2f} GB above the image, {seconds:.0f} s of CPU time'


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument('cases', nargs='*', default=CASES[:2], help=f'of {", ".join(CASES)}')
    parser.add_argument('--shape', type=int, nargs=2, default=(20_000, 20_000), metavar=('H', 'W'))
    parser.add_argument('--classes', type=int, default=4, help="a segmentor's")
    parser.add_argument('--measure', action='store_true', help='used by the benchmark itself')
    args = parser.parse_args()
    if args.measure:
        Path('figures.txt').write_text(measure(*args.cases, *args.shape))
        return
    environment = {**os.environ, 'PYTHONPATH': str(Path(__file__).parents[1])}
    with TemporaryDirectory() as folder:
        os.chdir(folder)
        with ProcessPoolExecutor(1) as pool:  # a child's peak would include that of its parent
            pool.submit(write_data, *args.shape).result()
        for case in args.cases:
            write_model(case, args.classes)
            flags = case, '--measure', '--shape', *map(str, args.shape)
            program = sys.executable, '-m', 'benchmarks.large_images', *flags
            subprocess.run(program, env=environment, stdout=subprocess.DEVNULL, check=True)
            print(
                f'{case}, {args.shape[1]}×{args.shape[0]}: {Path("figures.txt").read_text()}',
                flush=True,
            )


if __name__ == '__main__':
    main()
