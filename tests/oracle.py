"""Data whose labels can be read off its pixels, and a model for each task that reads them.

Class i is pure colour in channel i. The models see only the image, so a flip, a resize or a label
that goes wrong anywhere between the file and the metric costs them their perfect score.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import torch
from mmdet.models.detectors import BaseDetector
from mmengine.config import Config
from mmengine.model import BaseModule
from mmengine.registry import MODELS
from mmengine.structures import InstanceData
from PIL import Image

from tests.helpers import cli, cli_error, read_metrics
from tests.label_files import convert

NAMES = ('red', 'green', 'blue')
COUNTS = dict(train=4, val=5, test=3)
MIXED_SIZES = (40, 56), (48, 44), (48, 44), (64, 40)
PERFECT = {
    'seg': {'mIoU': 100, 'aAcc': 100},
    'det': {'coco/bbox_mAP': 1},
    'cls': {'accuracy/top1': 100},
}


@MODELS.register_module()
class Pixels(BaseModule):
    def forward(self, images):
        return (images,)


@MODELS.register_module()
class ColourDetector(BaseDetector):
    """Finds each patch of colour. Its label i stands for the channel `channels[i]`."""

    def __init__(self, test_cfg, masks=False, **options):
        super().__init__(**options)
        self.most, self.masks = test_cfg['rcnn']['max_per_img'], masks
        self.register_buffer('channels', torch.arange(3))
        self.weight = torch.nn.Parameter(torch.ones(()))

    def loss(self, images, samples):
        """It logs the share of the training labels that it gives itself."""
        found = self.predict(images, samples)
        pairs = [(s.pred_instances.labels.tolist(), s.gt_instances.labels.tolist()) for s in found]
        agreement = np.mean([sorted(ours) == sorted(truth) for ours, truth in pairs])
        return dict(loss=self.weight**2, agreement=torch.tensor(agreement))

    def predict(self, images, samples):
        for image, sample in zip(images, samples, strict=True):
            height, width = sample.img_shape
            found = []
            for label, channel in enumerate(image[self.channels, :height, :width] > 0.5):
                _, regions, stats, _ = cv2.connectedComponentsWithStats(
                    channel.byte().cpu().numpy()
                )
                for i, (x, y, w, h, _) in enumerate(stats[1:].tolist(), start=1):
                    found.append((label, [x, y, x + w, y + h], regions == i))
            labels, boxes, masks = zip(*found[: self.most], strict=True)
            sample.pred_instances = InstanceData(
                labels=torch.tensor(labels),
                bboxes=torch.tensor(boxes) / torch.tensor(sample.scale_factor * 2),
                scores=torch.linspace(0.9, 0.5, len(labels)),
                **dict(masks=torch.tensor(np.stack(masks))) if self.masks else {},
            )
        return samples

    extract_feat = _forward = None


def scene(rng, height, width):
    """(class, x, y, w, h) for two of the classes. No scene is its own mirror image."""
    labels = rng.permutation(3)[:2].tolist()
    corners = [rng.integers(1, (width // 2 - 12, 8)).tolist() for _ in labels]
    places = enumerate(zip(labels, corners, strict=True))
    return [(label, x, y + i * height // 2, 11, 9) for i, (label, (x, y)) in places]


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def write_data(task, root, counts=COUNTS, sizes=MIXED_SIZES, scene=scene):
    """Every split names its images 0.png, 1.png and so on, and numbers them from 1."""
    rng = np.random.default_rng(0)
    for split, count in counts.items():
        categories = [dict(id=i, name=name) for i, name in enumerate(NAMES, start=1)]
        coco = dict(info={}, images=[], annotations=[], categories=categories)
        for number in range(count):
            name, (height, width) = f'{number}.png', sizes[number % len(sizes)]
            mask = np.zeros((height, width), np.uint8)
            coco['images'].append(dict(id=number + 1, file_name=name, height=height, width=width))
            for label, x, y, w, h in scene(rng, height, width):
                mask[y : y + h, x : x + w] = label + 1
                coco['annotations'].append(
                    dict(
                        id=len(coco['annotations']) + 1,
                        image_id=number + 1,
                        category_id=label + 1,
                        bbox=[x, y, w, h],
                        segmentation=[[x, y, x + w, y, x + w, y + h, x, y + h]],
                        area=w * h,
                        iscrowd=0,
                    )
                )
            colours = 255 * np.eye(4, 3, k=-1, dtype=np.uint8)
            if task == 'cls':
                image = colours[np.full_like(mask, number % 3 + 1)]
                save(root / split / NAMES[number % 3] / f'{number // 3}.png', image)
            else:
                save(root / 'images' / split / name, colours[mask])
            if task == 'seg':
                save(root / 'masks' / split / name, mask)
        if task == 'det':
            (root / f'{split}.json').write_text(json.dumps(coco))


SCALING = dict(mean=[0, 0, 0], std=[255, 255, 255])
LOAD = dict(type='LoadImageFromFile')
SEG_NAMES = ('background', *NAMES)


def _model(task):
    backbone = dict(type='Pixels')
    if task == 'seg':
        head = dict(type='FCNHead', in_channels=3, channels=3, num_classes=4, dropout_ratio=0)
        return dict(
            type='FusedEncoderDecoder',
            data_preprocessor=dict(
                SCALING, type='SegDataPreProcessor', bgr_to_rgb=True, size=(64, 64)
            ),
            backbone=backbone,
            decode_head=dict(head, num_convs=0, concat_input=False),
            test_cfg=dict(mode='whole'),
        )
    if task == 'det':
        return dict(
            type='ColourDetector',
            data_preprocessor=dict(SCALING, type='DetDataPreprocessor', bgr_to_rgb=True),
            test_cfg=dict(rcnn=dict(max_per_img=100)),
        )
    return dict(
        type='ImageClassifier',
        data_preprocessor=dict(SCALING, to_rgb=True),
        backbone=backbone,
        neck=dict(type='GlobalAveragePooling'),
        head=dict(type='LinearClsHead', in_channels=3, num_classes=3),
    )


def _dataset(kind, split, layout):
    if kind in ('MaskFolderDataset', 'BaseSegDataset'):
        own = kind == 'MaskFolderDataset'
        folders = dict(img_path=f'images/{split}', seg_map_path=f'masks/{split}')
        where = dict(split=split, mask_values=[0, 1, 2, 3])
        where = where if own else dict(img_suffix='.png', data_prefix=folders)
        labels = dict(type='LoadMask' if own else 'LoadAnnotations')
        pipeline = [LOAD, labels, dict(type='PackSegInputs')]
        return dict(where, metainfo=dict(classes=SEG_NAMES), pipeline=pipeline)
    if TASK_OF[kind] == 'det':
        where = dict(ann_file=f'{split}.json', data_prefix=dict(img=f'images/{split}'))
        resize, labels = dict(type='Resize', scale_factor=1.0), dict(type='LoadAnnotations')
        return dict(
            dict(split=split, layout=layout) if kind == 'ObjectFolderDataset' else where,
            metainfo=dict(classes=NAMES),
            pipeline=[LOAD, resize, labels, dict(type='PackDetInputs')],
        )
    own = dict(split=split, metainfo=dict(classes=NAMES))
    where = own if kind == 'ClassFolderDataset' else dict(data_prefix=split)
    return dict(where, pipeline=[LOAD, dict(type='PackInputs')])


TASK_OF = dict(
    MaskFolderDataset='seg',
    BaseSegDataset='seg',
    CocoFileDataset='det',
    CocoDataset='det',
    ObjectFolderDataset='det',
    ClassFolderDataset='cls',
    CustomDataset='cls',
)


@dataclass
class Oracle:
    """A config that a test may edit, with its data in `data/` and its weights in `oracle.pth`."""

    task: str
    cfg: Config

    @classmethod
    def on(cls, kind, layout='YOLO', **data):
        """The oracle for a data set class, with batches of two images of mixed sizes."""
        task = TASK_OF[kind]
        write_data(task, Path('data'), **data)
        if kind == 'ObjectFolderDataset':
            convert(Path('data'), layout, outlines=True)
        cfg = dict(
            default_scope=dict(seg='mmseg', det='mmdet', cls='mmpretrain')[task],
            custom_imports=dict(imports=['rdnet_mm.plugin', 'tests.oracle']),
            model=_model(task),
            optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.05)),
            train_cfg=dict(by_epoch=False, max_iters=2, val_interval=1),
            default_hooks=dict(
                checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=1),
                logger=dict(type='LoggerHook', interval=1, log_metric_by_epoch=False),
            ),
            log_processor=dict(by_epoch=False),
            randomness=dict(seed=0),
        )
        for split in COUNTS:
            sampler = dict(type='DefaultSampler', shuffle=False)
            cfg[f'{split}_dataloader'] = dict(
                batch_size=1 if (split, task) == ('train', 'cls') else 2,
                sampler=dict(type='InfiniteSampler') if split == 'train' else sampler,
                dataset=dict(_dataset(kind, split, layout), type=kind, data_root='data'),
            )
        for split in 'val', 'test':
            cfg[f'{split}_cfg'] = {}
            cfg[f'{split}_evaluator'] = {
                'seg': dict(type='IoUMetric'),
                'det': dict(type='CocoMetric', ann_file=f'data/{split}.json'),
                'cls': dict(type='Accuracy'),
            }[task]
            if kind == 'ObjectFolderDataset':
                del cfg[f'{split}_evaluator']['ann_file']
        oracle = cls(task, Config(cfg))
        oracle.save_weights(sorted(NAMES) if kind == 'CustomDataset' else NAMES)
        return oracle

    @classmethod
    def from_new(cls, task, **data):
        """The config that `new` writes for the data, around the oracle's model."""
        write_data(task, Path('data'), **data)
        cli('new', 'data', '--backbone', 'lcfnet_s', '--out', 'new.py')
        cfg = Config.fromfile('new.py')
        limits = dict(test_cfg=cfg.model.test_cfg) if task != 'cls' else {}
        cfg.model = _model(task) | limits
        if task == 'det':
            cfg.test_evaluator.metric = cfg.val_evaluator.metric = 'bbox'
        for split in COUNTS:
            cfg[f'{split}_dataloader'].update(num_workers=0, persistent_workers=False)
        oracle = cls(task, cfg)
        oracle.save_weights(named=task != 'seg')
        return oracle

    def save_weights(self, order=NAMES, named=True, **meta):
        """A checkpoint whose outputs are in `order`."""
        channels = torch.tensor([NAMES.index(name) for name in order])
        weight, names = 4 * torch.eye(3)[channels], list(order)
        if self.task == 'seg':
            names = ['background', *order]
            state = {
                'decode_head.conv_seg.weight': torch.cat([0 * weight[:1], weight])[..., None, None],
                'decode_head.conv_seg.bias': torch.tensor([2.0, 0, 0, 0]),
            }
        elif self.task == 'det':
            state = dict(channels=channels, weight=torch.ones(()))
            meta.setdefault('category_ids', (channels + 1).tolist())
        else:
            state = {'head.fc.weight': weight, 'head.fc.bias': torch.zeros(3)}
        meta = {key: value for key, value in dict(meta, classes=names).items() if value and named}
        torch.save(dict(state_dict=state, meta=dict(dataset_meta=meta)), 'oracle.pth')

    def datasets(self):
        return [self.cfg[f'{split}_dataloader'].dataset for split in COUNTS]

    @property
    def config(self):
        settings = self.cfg.to_dict().items()
        Path('oracle.py').write_text(''.join(f'{key} = {value!r}\n' for key, value in settings))
        return 'oracle.py'

    def run(self, *flags, checkpoint='oracle.pth'):
        cli('test', self.config, checkpoint, '--work-dir', 'tested', *flags)

    def test(self, *flags, **options):
        self.run('--out', 'metrics.json', '--out-item', 'metrics', *flags, **options)
        return read_metrics('metrics.json')

    def error(self, *flags):
        return cli_error('test', self.config, 'oracle.pth', '--work-dir', 'tested', *flags)

    def train(self, *flags):
        start = '--cfg-options', 'load_from=oracle.pth'
        cli('train', self.config, '--work-dir', 'run', *start, *flags)

    def assert_perfect(self, *flags, **options):
        scores = self.test(*flags, **options)
        assert {name: scores[name] for name in PERFECT[self.task]} == PERFECT[self.task], scores
        return scores


def logged(name, work_dir='run'):
    """Each line of the run's scalars that has `name`."""
    files = sorted(Path(work_dir).glob('*/vis_data/scalars.json'))
    lines = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    return [line for line in lines if name in line]


def edit_json(path, change):
    data = json.loads(Path(path).read_text())
    change(data)
    Path(path).write_text(json.dumps(data))


def reverse_ids(coco):
    """The same labels, with the categories in the opposite order and under other ids."""
    coco['categories'] = [dict(c, id=9 - c['id']) for c in reversed(coco['categories'])]
    for annotation in coco['annotations']:
        annotation['category_id'] = 9 - annotation['category_id']
