"""Data sets that are small enough for a CPU, cut from CIFAR-10 and COCO."""

import json
import shutil
from pathlib import Path

import numpy as np
from PIL import Image
from pycocotools.coco import COCO


def few_images(folders: Path, out: Path, count: int) -> Path:
    """Copy class folders, with the first `count` training images of each class."""
    shutil.copytree(folders / 'val', out / 'val', dirs_exist_ok=True, copy_function=shutil.copyfile)
    for folder in sorted((folders / 'train').iterdir()):
        (out / 'train' / folder.name).mkdir(parents=True, exist_ok=True)
        for path in sorted(folder.iterdir())[:count]:
            shutil.copyfile(path, out / 'train' / folder.name / path.name)
    return out


def small_people(coco: Path, out: Path, factor: float, as_masks: bool = False) -> Path:
    """COCO's images of people, with each side multiplied by `factor`, and their boxes or masks."""
    for split in 'train', 'val':
        source = COCO(coco / f'annotations/instances_{split}2017.json')
        (person,) = source.loadCats(source.getCatIds(catNms=['person']))
        images, boxes = [], []
        for entry in source.loadImgs(sorted(source.getImgIds(catIds=[person['id']]))):
            name, size = (
                f'{entry["id"]}.png',
                [round(entry[k] * factor) for k in ('width', 'height')],
            )
            image = Image.open(coco / f'{split}2017' / entry['file_name']).convert('RGB')
            _save(image.resize(size), out / 'images' / split / name)
            people = source.loadAnns(source.getAnnIds([entry['id']], [person['id']]))
            if as_masks:
                mask = Image.fromarray(np.max([source.annToMask(one) for one in people], axis=0))
                _save(mask.resize(size, Image.Resampling.NEAREST), out / 'masks' / split / name)
            images.append(
                {'id': entry['id'], 'file_name': name, 'width': size[0], 'height': size[1]}
            )
            boxes += [
                {key: one[key] for key in ('id', 'image_id', 'category_id', 'iscrowd')}
                | {'bbox': [x * factor for x in one['bbox']], 'area': one['area'] * factor**2}
                for one in people
            ]
        if not as_masks:
            labels = {'images': images, 'annotations': boxes, 'categories': [person]}
            (out / f'{split}.json').write_text(json.dumps(labels))
    return out


def _save(image: Image.Image, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
