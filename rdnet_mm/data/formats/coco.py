"""Read a COCO file, and repair the ways in which labelling tools depart from the format."""

import filecmp
import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np

from rdnet_mm.data.files import base_name, text_key
from rdnet_mm.data.images import image_size
from rdnet_mm.errors import UserError, repeats, some

MAX_BYTES = 2**32  # nine times COCO's training file
#: COCO's protocol counts this many detections. None of COCO's own images has as many objects.
COCO_LIMIT = 100
BACKGROUND = re.compile(r'_*(background|bg|ignore|void|unlabell?ed)_*', re.IGNORECASE)


class CocoFile:
    """A COCO file's images, categories and annotations, with whatever was left out filled in.

    Annotations are numbered from 1, since pycocotools takes a match with id 0 for a miss.

    Args:
        crowds_are_objects: Disregard `iscrowd`, which some tools set on every painted mask.

    Attributes:
        annotations: One without a segmentation has `maskless=True`, and its box as its polygon.
    """

    def __init__(self, path: str | Path, crowds_are_objects: bool = False) -> None:
        self.path, self.crowds_are_objects = Path(path), crowds_are_objects
        data = _read_json(self.path)
        try:
            self.images: list[dict[str, Any]] = data['images']
            self.annotations: list[dict[str, Any]] = data.get('annotations', [])
            self.categories: list[dict[str, Any]] = data['categories']
            self._complete()
        except UserError:
            raise
        except (AttributeError, KeyError, TypeError, IndexError, ValueError) as error:
            reason = f'{type(error).__name__} {error}'
            raise UserError(f'{path} is not a COCO file: {reason}.') from error

    def _complete(self) -> None:
        image_ids, category_ids = (self._ids(kind) for kind in ('images', 'categories'))
        for image in self.images:
            image['file_name'] = image['file_name'].replace('\\', '/')
        for category in self.categories:
            category['name'] = text_key(str(category['name'])).strip()
        for number, annotation in enumerate(self.annotations, start=1):
            for key, known in ('image_id', image_ids), ('category_id', category_ids):
                if annotation[key] not in known:
                    raise UserError(
                        f'In {self.path}, annotation {annotation.get("id", number)} has '
                        f'{key} {annotation[key]!r}, which the file does not list.'
                    )
            annotation['id'] = number
            is_crowd = 0 if self.crowds_are_objects else annotation.get('iscrowd')
            annotation['iscrowd'] = int(is_crowd or 0)
            if not (annotation.get('bbox') or annotation.get('segmentation')):
                raise UserError(
                    f'In {self.path}, an annotation of image {annotation["image_id"]} has neither '
                    'a box nor an outline. Remove it.'
                )
            annotation['maskless'] = _complete_shape(annotation)
        self.instances = Counter(annotation['category_id'] for annotation in self.annotations)

    def _ids(self, kind: str) -> set[Any]:
        ids = [item['id'] for item in getattr(self, kind)]
        if repeated := repeats(ids):
            raise UserError(f'In {self.path}, several {kind} share the id {some(repeated)}.')
        return set(ids)

    def class_names(self) -> list[str]:
        """The category names in order of id, without unused background or group categories."""
        groups = {category.get('supercategory') for category in self.categories}
        kept = []
        for category in sorted(self.categories, key=lambda category: category['id']):
            name, is_used = category['name'], self.instances[category['id']] > 0
            is_group = category['id'] == 0 and name in groups  # Roboflow exports one
            if is_used or not (is_group or BACKGROUND.fullmatch(name)):
                kept.append(name)
        if repeated := repeats(kept):
            raise UserError(
                f'In {self.path}, several categories are called {some(repeated)}. Rename them, or '
                'list the classes in `--classes`, which joins categories of one name.'
            )
        return kept

    @property
    def maskless(self) -> int:
        return sum(annotation['maskless'] for annotation in self.annotations)

    def used_names(self) -> list[str]:
        return [c['name'] for c in self.categories if self.instances[c['id']]]

    def select(self, classes: Sequence[str], training: bool) -> list[int]:
        """Keep the annotations of `classes`, and return the category id of each, by name."""
        wanted = [text_key(name).strip() for name in classes]
        if repeated := repeats(wanted):
            raise UserError(f'The classes list {some(repeated)} twice.')
        ids: dict[str, int] = {}
        for category in sorted(self.categories, key=lambda c: not self.instances[c['id']]):
            ids.setdefault(category['name'], category['id'])
        absent = [name for name in wanted if name not in ids]
        unclaimed = [name for name in self.used_names() if name not in wanted]
        if absent and (training or unclaimed):
            guess = get_close_matches(absent[0], unclaimed or ids, 1)
            raise UserError(
                f'{self.path} has no category {some([repr(name) for name in absent])}. '
                + (f'Is {absent[0]!r} its {guess[0]!r}? ' if guess else f'It has {some(ids, 8)}. ')
                + 'Correct the file, or the classes (`--classes`, or `metainfo` in a config).'
            )
        ids.update({name: max(ids.values(), default=0) + i for i, name in enumerate(absent, 1)})
        chosen = set(wanted)
        kept = {c['id']: ids[c['name']] for c in self.categories if c['name'] in chosen}
        self.annotations = [a for a in self.annotations if a['category_id'] in kept]
        for annotation in self.annotations:
            annotation['category_id'] = kept[annotation['category_id']]
        self.categories = [{'id': ids[name], 'name': name} for name in wanted]
        return [ids[name] for name in wanted]

    def locate(self, folder: Path, ignore_exif: bool = False) -> None:
        """Make each `file_name` relative to `folder`, and fill in the sizes that are missing.

        Tools write names with the folders of the machine that they ran on, which are dropped.
        """
        missing, owners = [], dict[str, str]()
        for image in self.images:
            written = image['file_name']
            name = _find(written, folder)
            if name is None or owners.setdefault(name, written) != written:
                missing.append(written)
                continue
            image['file_name'] = name
            if not (image.get('width') and image.get('height')):
                image['height'], image['width'] = image_size(folder / name, ignore_exif)
        if missing:
            raise UserError(f'{self.path} lists images that are not in {folder}: {some(missing)}.')

    def ids_of(self, images: Iterable[Path], folder: Path) -> list[Any]:
        """The id of each image, or None. The file's own images may be in `folder`."""
        by_name = defaultdict(list)
        for entry in self.images:
            by_name[base_name(entry['file_name'])].append(entry)
        ids = []
        for image in images:
            entries = by_name[text_key(image.name)]
            likeness = [_likeness(entry['file_name'], folder, image) for entry in entries]
            best = max(likeness, default=0)
            is_clear = best > 0 and likeness.count(best) == 1
            ids.append(entries[likeness.index(best)]['id'] if is_clear else None)
        return ids


def _find(written: str, folder: Path) -> str | None:
    """The longest tail of a `file_name`, such as `b/c.jpg` of `a/b/c.jpg`, found in `folder`."""
    parts = written.split('/')
    tails = ('/'.join(parts[i:]) for i in range(len(parts)))
    spellings = (form for t in tails for form in (t, text_key(t), unicodedata.normalize('NFD', t)))
    return next((name for name in spellings if (folder / name).is_file()), None)


def _likeness(written: str, folder: Path, image: Path) -> int:
    """Rank a `file_name` as a match for `image`.

    3 is the same file, 2 a copy under the same relative path, 1 a copy elsewhere, and 0 no match.
    """
    same_path = text_key(image.as_posix()).endswith(f'/{text_key(written)}')
    if (name := _find(written, folder)) is None:  # the path is all that there is to go by
        return 2 if same_path else 0
    if image.samefile(folder / name):
        return 3
    if not filecmp.cmp(image, folder / name, shallow=False):
        return 0
    return 2 if same_path else 1


def most_objects(annotations: Iterable[Mapping[str, Any]]) -> int:
    """The largest number of objects in one image, not counting crowds."""
    counts = Counter(a['image_id'] for a in annotations if not a.get('iscrowd'))
    return max(counts.values(), default=0)


def _read_json(path: Path) -> Any:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f'it is over the limit of {MAX_BYTES >> 30} GiB')
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f'Cannot read {path}: {error}.') from error


def _complete_shape(annotation: dict[str, Any]) -> bool:
    """Fill in `bbox`, `area` and `segmentation` from one another. True if it had no outline."""
    outline = annotation.get('segmentation') or []
    if isinstance(outline, list):
        if outline and not isinstance(outline[0], list):
            outline = [outline]
        outline = [polygon for polygon in outline if len(polygon) >= 6 and len(polygon) % 2 == 0]
    maskless = not outline
    if maskless:
        left, top, width, height = annotation['bbox']
        right, bottom = left + width, top + height
        outline = [[left, top, right, top, right, bottom, left, bottom]]
    annotation['segmentation'] = outline
    if not (annotation.get('bbox') and annotation.get('area')):
        box, area = _measure(outline)
        annotation['bbox'] = annotation.get('bbox') or box
        annotation['area'] = annotation.get('area') or area
    return maskless


def _measure(outline: Any) -> tuple[list[float], float]:
    if isinstance(outline, dict):
        from pycocotools import mask

        if isinstance(outline['counts'], list):
            outline = mask.frPyObjects(outline, *outline['size'])
        return mask.toBbox(outline).tolist(), float(mask.area(outline))
    polygons = [np.reshape(polygon, (-1, 2)).astype(float).T for polygon in outline]
    corners = np.concatenate(polygons, axis=1)
    area = sum(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2 for x, y in polygons)
    return [*corners.min(axis=1).tolist(), *np.ptp(corners, axis=1).tolist()], float(area)


def run_lengths(mask: np.ndarray) -> dict[str, Any]:
    """An (H, W) mask of booleans or bytes, in COCO's compressed form."""
    import cv2
    from pycocotools.mask import encode

    # The runs go down the columns, and OpenCV transposes far faster than NumPy.
    return encode(cv2.transpose(mask.view(np.uint8)).T)
