"""Write predictions as pictures, and in the formats that other tools read."""

import json
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from rdnet_mm.cfg.walk import coco_datasets
from rdnet_mm.data.formats.coco import CocoFile
from rdnet_mm.data.inputs import result_names
from rdnet_mm.data.parallel import parallel_map
from rdnet_mm.drawing.pictures import overlay, palette
from rdnet_mm.engine.predictor import Prediction, Predictor
from rdnet_mm.errors import UserError

_INDEX = 'predicted_images.json'


def save_predictions(
    predictor: Predictor, images: list[Path], out: Path, min_score: float = 0.3
) -> list[str]:
    """Predict `images` into `out`, and return the errors of those that could not be read.

    Args:
        min_score: Instances below this score are not drawn, but are in `results.json`.
    """
    names, classes = result_names(images), predictor.classes
    json_entries = predictor.task.json_entries
    numbers, categories = _ids(predictor, images)
    ids = dict(zip(images, numbers, strict=False))
    index: dict[str, Any] = {'info': {}, 'images': [], 'annotations': []}
    index['categories'] = [{'id': i, 'name': n} for i, n in zip(categories, classes, strict=True)]
    out.mkdir(parents=True, exist_ok=True)
    _write_json(out / _INDEX, index)

    def write(result: Prediction) -> tuple[Path, str | None, Any, list[dict[str, Any]]]:
        path, labels = result.path, result.labels
        if result.error:
            return path, result.error, None, []
        picture = overlay(result.image, labels.confident(min_score), classes)
        picture.save(_with_parent(out / 'overlays' / f'{names[path]}.jpg'), quality=90)
        if labels.pixels is not None:
            _save_mask(out / 'masks' / f'{names[path]}.png', labels.pixels, len(classes))
        image = {'image_id': ids[path], 'file_name': str(path)}
        found = json_entries(labels, categories, classes) if json_entries else []
        entries = [image | entry for entry in found]
        return path, None, result.image.shape, entries

    errors, results = [], []
    written = parallel_map(write, predictor(*images), 2)
    for path, error, shape, entries in tqdm(written, 'Predicting', len(images), unit='image'):
        if error:
            errors.append(error)
            continue
        size = {'width': shape[1], 'height': shape[0]}
        index['images'].append({'id': ids[path], 'file_name': str(path), **size})
        results += entries
    _write_json(out / _INDEX, index)
    if json_entries:
        _write_json(out / 'results.json', results)
    return errors


def _ids(predictor: Predictor, images: list[Path]) -> tuple[Iterable[Any], list[int]]:
    """The ids of the images and of the classes.

    If the config's COCO test or validation file lists every image, its ids are used, so that the
    results can be scored against it.
    """
    for dataset, file in coco_datasets(predictor.cfg, ('test', 'val')):
        if file.is_file():
            coco = CocoFile(file)
            prefix = (dataset.get('data_prefix') or {}).get('img', '')
            listed = coco.ids_of(images, Path(dataset.get('data_root') or '', prefix))
            if len(set(listed) - {None}) == len(images):
                with suppress(UserError):  # the file has other classes
                    return listed, coco.select(predictor.classes, training=False)
                return listed, _category_ids(predictor)
    numbers = [int(image.stem) if image.stem.isdecimal() else None for image in images]
    distinct = len(set(numbers) - {None}) == len(images)
    return numbers if distinct else count(1), _category_ids(predictor)


def _category_ids(predictor: Predictor) -> list[int]:
    classes, known = predictor.classes, predictor.model.dataset_meta.get('category_ids') or []
    if len(known) == len(classes):
        return known
    return list(predictor.task.category_ids(predictor.cfg, classes))


def _save_mask(path: Path, pixels: np.ndarray, classes: int) -> None:
    """A palette PNG whose indices are the labels, or a 16-bit one past 256 classes."""
    mask = Image.fromarray(pixels.astype(np.uint8 if classes <= 256 else np.uint16))
    if classes <= 256:
        mask.putpalette(palette(classes).tobytes())
    mask.save(_with_parent(path), compress_level=3)


def _with_parent(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value), 'ascii')
