"""Each transfer config reads a miniature of its data set's real layout."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from mmengine.config import Config
from mmpretrain.datasets import FGVCAircraft, Food101
from PIL import Image
from scipy.io import savemat

from rdnet_mm.cfg.overrides import set_data_root
from rdnet_mm.engine.build import class_count
from rdnet_mm.engine.check import build_datasets
from rdnet_mm.weights.zoo import config_path

RED = (200, 30, 30)
# Each miniature has two training images of classes 0 and 2, and a test image of class 1.


def write(path, content=None):
    path = Path('data', path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if content is None:
        Image.new('RGB', (40, 30), RED).save(path)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)


def cifar(folder, train, test, meta, key):
    for names, labels in (train, [0, 2]), ([test], [1]):
        for i, name in enumerate(names):
            chosen = [] if i else labels
            pixels = np.tile(np.repeat(np.uint8(RED), 1024), (len(chosen), 1))
            write(f'{folder}/{name}', pickle.dumps({'data': pixels, f'{key}labels': chosen}))
    write(f'{folder}/{meta}', pickle.dumps({f'{key}label_names': list('abc')}))


def flowers102():
    for i in range(1, 6):
        write(f'jpg/image_{i:05d}.jpg')
    savemat('data/imagelabels.mat', dict(labels=[1, 1, 3, 3, 2]))
    savemat('data/setid.mat', dict(trnid=[1, 2], valid=[3, 4], tstid=[5, 5]))


def cars():
    rows = [
        (f'car_ims/{i}.jpg', label, test) for i, label, test in [(1, 1, 0), (2, 3, 0), (3, 2, 1)]
    ]
    for name, *_ in rows:
        write(name)
    fields = [('relative_im_path', 'O'), ('class', 'O'), ('test', 'O')]
    savemat('data/cars_annos.mat', dict(annotations=np.array(rows, dtype=fields)))


def inaturalist(year):
    for split, labels in ('train', [0, 2]), ('val', [1]):
        images = [dict(id=9 + i, file_name=f'train_val{year}/Aves/{i}/x.jpg') for i in labels]
        for image in images:
            write(image['file_name'])
        annotations = [dict(id=i, image_id=9 + i, category_id=i) for i in reversed(labels)]
        categories = [dict(id=i, name=f'species {i}') for i in (2, 0, 1)]
        write(
            f'{split}{year}.json',
            json.dumps(dict(images=images, annotations=annotations, categories=categories)),
        )


def cub():
    for i in 1, 2, 3:
        write(f'images/00{i}.Bird/x.jpg')
    write('images.txt', ''.join(f'{i} 00{i}.Bird/x.jpg\n' for i in (1, 2, 3)))
    write('image_class_labels.txt', '1 1\n2 2\n3 3\n')
    write('train_test_split.txt', '1 1\n2 0\n3 1\n')


def food101():
    for split, labels in ('train', [0, 2]), ('test', [1]):
        names = [f'{Food101.METAINFO["classes"][i]}/7' for i in labels]
        write(f'meta/{split}.txt', '\n'.join(names))
        for name in names:
            write(f'images/{name}.jpg')


def aircraft():
    for split, labels in ('trainval', [0, 2]), ('test', [1]):
        lines = [f'000{i} {FGVCAircraft.METAINFO["classes"][i]}' for i in labels]
        write(f'data/images_variant_{split}.txt', '\n'.join(lines))
        for i in labels:
            write(f'data/images/000{i}.jpg')


BATCHES = [f'data_batch_{i}' for i in range(1, 6)]
SETS = {
    'cifar10': (
        10,
        lambda: cifar('cifar-10-batches-py', BATCHES, 'test_batch', 'batches.meta', ''),
    ),
    'cifar100': (100, lambda: cifar('cifar-100-python', ['train'], 'test', 'meta', 'fine_')),
    'flowers102': (102, flowers102),
    'cars': (196, cars),
    'inat2018': (8142, lambda: inaturalist(2018)),
    'inat2019': (1010, lambda: inaturalist(2019)),
    'cub': (200, cub),
    'food101': (101, food101),
    'aircraft': (100, aircraft),
}


@pytest.mark.parametrize('name', SETS)
def test_labels_splits_and_colours(name, monkeypatch):
    monkeypatch.setattr('mmpretrain.datasets.cifar.check_md5', lambda *_: True)  # of the real files
    classes, make = SETS[name]
    make()
    cfg = Config.fromfile(config_path(f'rdnet_t_{name}'))
    set_data_root(cfg, 'data')
    built = build_datasets(cfg, ['train', 'test'])
    assert class_count(cfg) == cfg.data_preprocessor.num_classes == classes
    for dataset, expected in zip(built.values(), [{0, 2}, {1}], strict=True):
        items = [dataset[i] for i in range(len(dataset))]
        assert {int(item['data_samples'].gt_label) for item in items} == expected
        assert all(item['inputs'].shape == (3, 224, 224) for item in items)
    assert cfg.data_preprocessor.to_rgb
    np.testing.assert_allclose(items[0]['inputs'][:, 0, 0].flip(0), RED, atol=3)
