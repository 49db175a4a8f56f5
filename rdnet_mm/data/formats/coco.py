"""Read a COCO file, and repair the ways in which labelling tools depart from the format."""

import filecmp
import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from math import nan
from pathlib import Path
from typing import Any

import numpy as np

from rdnet_mm.data.boxes import complete_shape
from rdnet_mm.data.files import base_name, folder_of, list_files, read_head, text_key, with_suffix
from rdnet_mm.data.images import image_size
from rdnet_mm.data.objects import Objects, Record, class_name
from rdnet_mm.data.split_lists import Lists, read_lists
from rdnet_mm.data.splits import assign_splits, split_in
from rdnet_mm.errors import UserError, repeats, some

MAX_BYTES = 2**32  # nine times COCO's training file
#: COCO's protocol counts this many detections. None of COCO's own images has as many objects.
COCO_LIMIT = 100
BACKGROUND = re.compile(r'_*(background|bg|ignore|void|unlabell?ed)_*', re.IGNORECASE)
NOT_LISTED = 'no COCO file lists it'
_NOT_INSTANCES = re.compile('(?<![a-z])(captions|keypoints|panoptic|stuff|image_info)')
_HEAD_BYTES = 2**16


def coco_files(root: Path, files: Iterable[str]) -> list[str]:
    """Those of `files` that hold COCO's boxes or instance masks."""

    def is_coco(file: str) -> bool:
        head = read_head(root / file, _HEAD_BYTES)
        # Label Studio's notes.json has only categories, but a long list of them may fill the head.
        keys = b'images|annotations' + b'|categories' * (len(head) == _HEAD_BYTES)
        # Other tools have the same keys, but for each image in a list, or with other values.
        is_object = re.match(rb'[^\[{]*\{', head)
        return bool(is_object and re.search(rb'"(%b)"\s*:\s*\[\s*[{\]]' % keys, head))

    files = with_suffix(files, ('.json',))
    return [f for f in files if not _NOT_INSTANCES.search(base_name(f)) and is_coco(f)]


class CocoFile(Objects):
    """A COCO file's images, categories and annotations, with whatever was left out filled in.

    Annotations are numbered from 1, since pycocotools takes a match with id 0 for a miss.

    Args:
        crowds_are_objects: Disregard `iscrowd`, which some tools set on every painted mask.
    """

    def __init__(self, path: str | Path, crowds_are_objects: bool = False) -> None:
        self.path = Path(path)
        data = read_json(self.path)
        try:
            lists = data['images'], data['categories'], data.get('annotations') or []
            self._complete(*lists, crowds_are_objects)
        except UserError:
            raise
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
            reason = f'{type(error).__name__} {error}'
            raise UserError(f'{path} is not a COCO file: {reason}.') from error
        super().__init__(self.path, *lists)

    def _complete(
        self,
        images: list[Record],
        categories: list[Record],
        annotations: list[Record],
        crowds_are_objects: bool,
    ) -> None:
        # Image ids stay as they are written, for other tools that score against the file. But
        # pycocotools cannot sort a mix of numbers and text.
        are_mixed = len({isinstance(image['id'], str) for image in images}) > 1
        for image in images:
            image['id'] = str(image['id']) if are_mixed else image['id']
            image['file_name'] = image['file_name'].replace('\\', '/')
            image |= {side: int(float(image.get(side) or 0)) for side in ('width', 'height')}
        for category in categories:
            category.update(id=_whole(category['id']), name=class_name(category['name']))
        known = {
            'image_id': self._ids('images', images),
            'category_id': self._ids('categories', categories),
        }
        for number, annotation in enumerate(annotations, start=1):
            place = f'annotation {annotation.get("id", number)}'
            for key, ids in known.items():
                written = annotation[key]
                annotation[key] = ids.get(written if written in ids else _whole(written))
                if annotation[key] is None:
                    raise UserError(
                        f'In {self.path}, {place} has {key} {written!r}, which the file does not '
                        'list.'
                    )
            is_crowd = not crowds_are_objects and _is_set(annotation.get('iscrowd'))
            annotation['iscrowd'] = int(_is_set(annotation.pop('ignore', 0)) or is_crowd)
            annotation['id'], annotation['place'] = number, place
            annotation['area'] = float(annotation.get('area') or 0)
            annotation['bbox'] = box = _numbers(annotation.get('bbox') or [])
            if len(box) not in (0, 4):
                raise UserError(f'In {self.path}, {place} has the box {box}, not four numbers.')
            annotation['segmentation'] = _outline(annotation.get('segmentation') or [])
            complete_shape(annotation)

    def _ids(self, kind: str, items: list[Record]) -> dict[Any, Any]:
        """Each id, by the ways in which an annotation may write it."""
        ids = [item['id'] for item in items]
        if repeated := repeats(ids):
            raise UserError(f'In {self.path}, several {kind} share the id {some(repeated)}.')
        return {_whole(id_): id_ for id_ in ids} | {id_: id_ for id_ in ids}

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

    def divide(
        self, folder: Path, seed: int, drawn: str | None, lists: Lists | None, root: Path
    ) -> tuple[dict[str, Objects], str | None]:
        """The splits of a located file, and the record of the draw.

        Args:
            lists: Files in `root` that list the splits. Without them, `seed` and `drawn` draw two.
        """
        names, record = [image['file_name'] for image in self.images], None
        if lists:
            splits, left_out = read_lists(root, lists, list(dict.fromkeys(names)))
        else:
            drawn_splits, _, record, left_out = assign_splits(folder, names, {}, seed, drawn)
            splits = {name: split for split, own in drawn_splits.items() for name in own}
        parts = {
            split: self.part([i['id'] for i in self.images if splits.get(i['file_name']) == split])
            for split in lists or ('train', 'val')
        }
        parts['train'].left_out += left_out
        return parts, record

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


def unlisted_images(path: Path, folder: Path, listed: Collection[str]) -> list[str]:
    """The images that lie beside the `listed` ones of the COCO file `path`, but have no entry."""
    own, folders = set(listed), set(map(folder_of, listed))
    found = [f for f in list_files(folder) if f not in own and folder_of(f) in folders]
    if found and not split_in(folder.name):  # the other splits' images may be in the same folder
        for file in coco_files(path.parent, (p.name for p in path.parent.iterdir() if p != path)):
            with suppress(UserError):
                names = {base_name(i['file_name']) for i in CocoFile(path.parent / file).images}
                found = [name for name in found if base_name(name) not in names]
    return found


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


def read_json(path: Path) -> Any:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f'it is over the limit of {MAX_BYTES >> 30} GiB')
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f'Cannot read {path}: {error}.') from error


def _whole(value: Any) -> Any:
    """An id that is written as text, as a number if it is one."""
    return int(value) if isinstance(value, str) and re.fullmatch(r'\s*-?\d+\s*', value) else value


def _is_set(flag: Any) -> bool:
    return flag.strip().lower() not in ('', '0', 'false') if isinstance(flag, str) else bool(flag)


def _numbers(values: Sequence[Any]) -> Sequence[float]:
    """A list of numbers, of which any may be text or null. The whole list may be text too."""
    try:
        sum(values)
    except TypeError:
        items = re.findall(r'[^\s,\[\]]+', values) if isinstance(values, str) else values
        return [nan if item in (None, '') else float(item) for item in items]
    return values


def _outline(written: Any) -> Any:
    """Run lengths, or the polygons that have at least three points."""
    if isinstance(written, dict):
        return {**written, 'size': [int(side) for side in written['size']]}
    polygons = map(_numbers, written if written and isinstance(written[0], list) else [written])
    return [polygon for polygon in polygons if len(polygon) >= 6 and len(polygon) % 2 == 0]


def run_lengths(mask: np.ndarray) -> dict[str, Any]:
    """An (H, W) mask of booleans or bytes, in COCO's compressed form."""
    import cv2
    from pycocotools.mask import encode

    # The runs go down the columns, and OpenCV transposes far faster than NumPy.
    return encode(cv2.transpose(mask.view(np.uint8)).T)
