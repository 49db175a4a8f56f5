"""Write predictions as pictures, and in the formats that other tools read."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from rdnet_mm.cfg.walk import coco_datasets
from rdnet_mm.data.formats.coco import CocoFile, run_lengths
from rdnet_mm.data.inputs import result_names
from rdnet_mm.drawing.pictures import Labels, annotate, palette, with_legend
from rdnet_mm.engine.predictor import Prediction, Predictor, ahead
from rdnet_mm.errors import UserError

_INDEX = 'predicted_images.json'
_COCO_IDS = [i for i in range(1, 91) if i not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]


def save_predictions(
    predictor: Predictor, images: list[Path], out: Path, min_score: float = 0.3
) -> list[str]:
    """Predict `images` into `out`, and return the errors of those that could not be read.

    Args:
        min_score: The least score of an instance in the overlays. `results.json` has them all.
    """
    names, classes = result_names(images), predictor.classes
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
        drawn = _confident(labels, min_score)
        overlay = with_legend(annotate(result.image, drawn, classes), [drawn], classes)
        overlay.save(_made(out / 'overlays' / f'{names[path]}.jpg'), quality=90)
        if labels.pixels is not None:
            _save_mask(_made(out / 'masks' / f'{names[path]}.png'), labels.pixels, len(classes))
        entries = _entries(
            labels, {'image_id': ids[path], 'file_name': str(path)}, categories, classes
        )
        return path, None, result.image.shape, entries

    errors, results = [], []
    written = ahead(write, predictor(*images), 2)
    for path, error, shape, entries in tqdm(written, 'Predicting', len(images), unit='image'):
        if error:
            errors.append(error)
            continue
        size = {'width': shape[1], 'height': shape[0]}
        index['images'].append({'id': ids[path], 'file_name': str(path), **size})
        results += entries
    _write_json(out / _INDEX, index)
    if not hasattr(predictor.model, 'decode_head'):
        _write_json(out / 'results.json', results)
    return errors


def _ids(predictor: Predictor, images: list[Path]) -> tuple[Iterable[Any], list[int]]:
    """The ids of the images and of the classes.

    They are those of the config's COCO test or validation file if it lists every image, so that it
    can score the results.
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
    if predictor.is_classifier or hasattr(predictor.model, 'decode_head'):
        return list(range(len(classes)))
    for _, file in coco_datasets(predictor.cfg, ('test',)):
        with suppress(UserError):  # the file is elsewhere, or has other classes
            return CocoFile(file).select(classes, training=True)
    is_coco = len(classes) == 80 and (classes[0], classes[-1]) == ('person', 'toothbrush')
    return _COCO_IDS if is_coco else list(range(1, len(classes) + 1))


def _confident(labels: Labels, min_score: float) -> Labels:
    if labels.boxes is None or labels.scores is None:
        return labels
    kept = labels.scores >= min_score
    return replace(labels, **{k: v[kept] for k, v in vars(labels).items() if v is not None})


def _entries(
    labels: Labels, image: dict[str, Any], ids: Sequence[int], names: Sequence[str]
) -> list[dict[str, Any]]:
    """COCO results for instances, and one record of the top classes for a classifier."""
    if labels.classes is None or labels.scores is None:
        return []
    scored = list(zip(labels.classes.tolist(), labels.scores.tolist(), strict=True))
    if labels.boxes is None:
        top = [{'label': label, 'class': names[label], 'score': score} for label, score in scored]
        return [{**image, 'top': top}]
    entries = [
        {**image, 'category_id': ids[label], 'score': score, 'bbox': [x, y, right - x, bottom - y]}
        for (label, score), (x, y, right, bottom) in zip(scored, labels.boxes.tolist(), strict=True)
    ]
    if labels.masks is not None:
        for entry, mask in zip(entries, labels.masks, strict=True):
            code = run_lengths(mask)
            entry['segmentation'] = {'size': code['size'], 'counts': code['counts'].decode()}
    return entries


def _save_mask(path: Path, pixels: np.ndarray, classes: int) -> None:
    """A palette PNG whose indices are the labels, or a 16-bit one past 256 classes."""
    mask = Image.fromarray(pixels.astype(np.uint8 if classes <= 256 else np.uint16))
    if classes <= 256:
        mask.putpalette(palette(classes).tobytes())
    mask.save(path, compress_level=3)


def _made(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value), 'ascii')
