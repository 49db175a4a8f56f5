"""Write predictions as pictures, and in the formats that other tools read."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from rdnet_mm.cfg.walk import coco_datasets
from rdnet_mm.data.files import printable
from rdnet_mm.data.formats.coco import CocoFile
from rdnet_mm.data.inputs import result_names
from rdnet_mm.data.videos import is_video, video_writer
from rdnet_mm.drawing.pictures import palette
from rdnet_mm.engine.predictor import Prediction, Predictor, map_ahead
from rdnet_mm.errors import UserError

#: The longest side that libjpeg writes.
_JPEG_LIMIT = 65_500


def save_predictions(
    predictor: Predictor, inputs: list[Path], out: Path, min_score: float = 0.3
) -> list[str]:
    """Predict images and videos into `out`, and return the errors of those that were unreadable.

    Args:
        min_score: Instances below this score are not drawn, but are in the results.
    """
    images = [path for path in inputs if not is_video(path)]
    numbers, categories = _ids(predictor, images)
    writer = _Writer(predictor, out, result_names(inputs), categories, min_score)
    errors = list(writer.write_images(dict(zip(images, numbers, strict=False)))) if images else []
    return errors + [
        error for path in filter(is_video, inputs) for error in writer.write_video(path)
    ]


@dataclass
class _Writer:
    """`write_images` and `write_video` yield the errors of files that could not be read."""

    predictor: Predictor
    out: Path
    names: dict[Path, str]
    categories: Sequence[int]
    min_score: float

    def write_images(self, ids: dict[Path, Any]) -> Iterator[str]:
        images, results = [], []
        written = map_ahead(self._write_image, self.predictor(*ids))
        for path, error, shape, entries in tqdm(written, 'Predicting', len(ids), unit='image'):
            if error:
                yield error
                continue
            name = str(path)
            images.append(
                {'id': ids[path], 'file_name': name, 'width': shape[1], 'height': shape[0]}
            )
            results += [{'image_id': ids[path], 'file_name': name, **entry} for entry in entries]
        self._write_index('predicted_images.json', images)
        if self.predictor.task.json_entries:
            self._file('results.json').write_text(json.dumps(results), 'ascii')

    def _write_image(self, result: Any) -> tuple[Path, str | None, Any, list[dict[str, Any]]]:
        if result.error:
            return result.path, result.error, None, []
        name, picture = self.names[result.path], result.draw(self.min_score)
        if max(picture.size) <= _JPEG_LIMIT:
            picture.save(self._file(f'overlays/{name}.jpg'), quality=90)
        else:
            picture.save(self._file(f'overlays/{name}.png'), compress_level=1)
        self._write_mask(result, name)
        return result.path, None, result.pixels.shape, self._entries(result)

    def write_video(self, path: Path) -> Iterator[str]:
        name = self.names[path]
        frames = tqdm(self.predictor(path), printable(path.name), unit='frame')
        with ExitStack() as stack:
            for result, picture in map_ahead(self._draw_frame, frames):
                if result.error:
                    yield result.error
                    break
                if result.frame == 0:
                    self._write_index(f'frame_results/{name}.json', [])
                    add = stack.enter_context(
                        video_writer(self._file(f'overlays/{name}.mp4'), path)
                    )
                    lines = stack.enter_context(self._file(f'frame_results/{name}.jsonl').open('w'))
                add(result.time, picture)
                line = {'frame': result.frame, 'time': round(result.time, 6)}
                if mask := self._write_mask(result, f'{name}/{result.frame:06}'):
                    line['mask'] = mask
                else:
                    line['results'] = self._entries(result)
                lines.write(f'{json.dumps(line)}\n')

    def _write_index(self, file: str, images: list[dict[str, Any]]) -> None:
        named = zip(self.categories, self.predictor.classes, strict=True)
        categories = [{'id': number, 'name': name} for number, name in named]
        index = {'info': {}, 'images': images, 'annotations': [], 'categories': categories}
        self._file(file).write_text(json.dumps(index), 'ascii')

    def _draw_frame(self, result: Prediction) -> tuple[Any, Any]:
        return result, None if result.error else np.asarray(result.draw(self.min_score))

    def _entries(self, result: Prediction) -> list[dict[str, Any]]:
        json_entries = self.predictor.task.json_entries
        return json_entries(result.labels, self.categories, result.classes) if json_entries else []

    def _write_mask(self, result: Prediction, name: str) -> str | None:
        """A palette PNG whose indices are the labels, or a 16-bit one past 256 classes."""
        if (pixels := result.labels.pixels) is None:
            return None
        classes, file = len(result.classes), f'masks/{name}.png'
        mask = Image.fromarray(pixels.astype(np.uint8 if classes <= 256 else np.uint16, copy=False))
        if classes <= 256:
            mask.putpalette(palette(classes).tobytes())
        mask.save(self._file(file), compress_level=3)
        return file

    def _file(self, name: str) -> Path:
        (self.out / name).parent.mkdir(parents=True, exist_ok=True)
        return self.out / name


def _ids(predictor: Predictor, images: list[Path]) -> tuple[Iterable[Any], list[int]]:
    """The ids of the images and of the classes.

    If the config's COCO test or validation file lists every image, its ids are used, so that the
    results can be scored against it.
    """
    for dataset, file in coco_datasets(predictor.cfg, ('test', 'val')):
        if images and file.is_file():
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
    classes, known = predictor.classes, predictor.network.dataset_meta.get('category_ids') or []
    if len(known) == len(classes):
        return known
    return list(predictor.task.category_ids(predictor.cfg, classes))
