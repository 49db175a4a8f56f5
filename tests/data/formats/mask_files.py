"""Write small segmentation data sets, and read them back through the real data set."""

from pathlib import Path

import numpy as np
from mmengine.registry import DATASETS, init_default_scope
from PIL import Image

from rdnet_mm.data.survey import Hints, survey

ROOT = Path('data')
COLOURS = np.array([[0, 0, 0], [0, 128, 0], [128, 0, 0]], dtype=np.uint8)


def truth(i, classes=3):
    return np.random.default_rng(i).integers(classes, size=(6, 10)).astype(np.uint8)


def picture(i):
    blocks = np.random.default_rng(i).integers(256, size=(3, 5, 1), dtype=np.uint8)
    return Image.fromarray(blocks.repeat(2, 0).repeat(2, 1).repeat(3, 2))


def save(image, path, **options):
    """`image` is Pillow's, or a function that writes to a path."""
    (ROOT / path).parent.mkdir(parents=True, exist_ok=True)
    image(ROOT / path) if callable(image) else image.save(ROOT / path, **options)


def write(encode=Image.fromarray, classes=3, image='images/{}.png', mask='masks/{}.png'):
    for i in range(5):
        save(picture(i), image.format(i))
        save(encode(truth(i, classes)), mask.format(i))


def build(found, **arguments):
    init_default_scope('mmseg')
    shared = dict(data_root=str(ROOT), metainfo=dict(classes=found.classes))
    return DATASETS.build(dict(shared, type='MaskFolderDataset', **arguments))


def samples(**hints):
    """What the survey found, and each sample by the digit in its name."""
    found = survey(ROOT, Hints(**hints))
    flag = 'color_ignore_orientation' if hints.get('ignore_exif') else 'color'
    pipeline = [dict(type='LoadImageFromFile', color_type=flag), dict(type='LoadMask')]
    loaded = {}
    for arguments in found.arguments.values():
        dataset = build(found, **arguments, pipeline=pipeline)
        assert dataset.left_out == found.left_out
        for sample in map(dataset.__getitem__, range(len(dataset))):
            loaded[int(next(filter(str.isdigit, Path(sample['img_path']).name)))] = sample
    return found, loaded


def assert_clean(values=3, expected=truth, count=5, **hints):
    found, loaded = samples(**hints)
    assert found.task == 'seg' and sorted(loaded) == list(range(count))
    for i, sample in loaded.items():
        np.testing.assert_array_equal(sample['gt_seg_map'], expected(i, values))
    return found


def palette_png(labels, colours=COLOURS):
    image = Image.fromarray(labels)
    image.putpalette(colours.tobytes())
    return image
