"""mmdet data sets for detection labels as people export them."""

import os
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from mmdet.datasets import CocoDataset
from mmdet.registry import DATASETS

from rdnet_mm.data.files import LeftOut
from rdnet_mm.data.formats.coco import NOT_LISTED, CocoFile, most_objects, unlisted_images
from rdnet_mm.data.formats.object_folder import ObjectFolder
from rdnet_mm.data.objects import Objects
from rdnet_mm.data.split_lists import Lists
from rdnet_mm.data.splits import choose_splits, describe_drawn
from rdnet_mm.drawing.pictures import palette
from rdnet_mm.errors import UserError

_EMPTY_POLYGON = [0] * 6


class ObjectDataset(CocoDataset):
    """`CocoDataset` over `Objects`, where label i is always `metainfo['classes'][i]`.

    Each sample says in `label_source` where `CocoFileMetric` finds the truth.
    An object with no outline gets an empty mask, which our runner keeps out of the mask loss.

    Args:
        seed: Draws the validation split where none is given, and `drawn` records that draw.
        crowds_are_objects: Disregard COCO's `iscrowd` and VOC's `difficult`.
        ignore_exif: The labels were made without the images' EXIF rotation.
        skip_unlabelled: Leave out the images that would otherwise count as background.

    Attributes:
        objects: How many the images have.
        maskless: How many of them have no outline.
        most_objects: How many the fullest image has.
        problems: The messages for what must be corrected before training.
    """

    def __init__(
        self,
        *args: Any,
        split: str | None = None,
        seed: int = 0,
        drawn: str | None = None,
        crowds_are_objects: bool = False,
        ignore_exif: bool = False,
        skip_unlabelled: bool = False,
        **options: Any,
    ) -> None:
        self.split, self.seed, self.drawn = split, seed, drawn
        self.crowds_are_objects, self.ignore_exif = crowds_are_objects, ignore_exif
        self.skip_unlabelled = skip_unlabelled
        self._left_out: list[LeftOut] = []
        metainfo = dict(options.get('metainfo') or {})
        if isinstance(metainfo.get('classes'), list | tuple):
            colours = list(map(tuple, palette(len(metainfo['classes'])).tolist()))
            options['metainfo'] = {'palette': colours, **metainfo}
        super().__init__(*args, **options)

    @property
    def label_source(self) -> tuple[Any, ...]:
        """The arguments of `CocoFile` or of `ObjectFolder`."""
        raise NotImplementedError

    def read_objects(self) -> Objects:
        raise NotImplementedError

    @property
    def left_out(self) -> list[LeftOut]:
        return self._left_out

    def load_data_list(self) -> list[dict[str, Any]]:
        found = self.read_objects()
        self.cat_ids = found.select(self.metainfo['classes'], training=not self.test_mode)
        self._metainfo['category_ids'] = self.cat_ids  # for `predict`, through the checkpoint
        self.cat2label = {category: label for label, category in enumerate(self.cat_ids)}
        found.drop_unusable()
        self._left_out, self.problems = found.left_out, found.problems
        self.objects, self.maskless = len(found.annotations), found.maskless
        self.most_objects = most_objects(found.annotations)

        by_image, self.cat_img_map = defaultdict(list), defaultdict(list)
        for annotation in found.annotations:
            if annotation['maskless']:
                annotation['segmentation'] = [_EMPTY_POLYGON]
            by_image[annotation['image_id']].append(annotation)
            self.cat_img_map[annotation['category_id']].append(annotation['image_id'])
        return [
            self.parse_data_info(
                {
                    'raw_img_info': {**image, 'img_id': image['id']},
                    'raw_ann_info': by_image[image['id']],
                }
            )
            for image in found.images
        ]

    def filter_data(self) -> list[dict[str, Any]]:
        kept = super().filter_data()
        ids, reason = {info['img_id'] for info in kept}, '`filter_cfg` finds it empty or too small'
        self._left_out += [
            LeftOut('file', info['img_path'], reason)
            for info in self.data_list
            if info['img_id'] not in ids
        ]
        return kept

    def prepare_data(self, index: int) -> Any:
        data = super().prepare_data(index)
        packed = (data or {}).get('data_samples', [])
        for sample in packed if isinstance(packed, list) else [packed]:  # a list under TTA
            sample.set_metainfo({'label_source': self.label_source})
        return data


@DATASETS.register_module()
class CocoFileDataset(ObjectDataset):
    """The images of a COCO file. `split` takes a part of them, and None takes all.

    Args:
        lists: For each split, the files in `data_root` that list its images, in place of a draw.
    """

    def __init__(self, *args: Any, lists: Lists | None = None, **options: Any) -> None:
        self.lists, splits = lists, lists or ('train', 'val')
        if (split := options.get('split')) not in (*splits, None):
            raise UserError(f"This COCO file's `split` is one of {[*splits, None]}, not {split!r}.")
        self._listed: list[str] = []
        super().__init__(*args, **options)

    @property
    def label_source(self) -> tuple[Any, ...]:
        return str(self.ann_file), self.crowds_are_objects

    def read_objects(self) -> Objects:
        coco, folder = CocoFile(*self.label_source), Path(self.data_prefix['img'])
        coco.locate(folder, self.ignore_exif)
        is_drawn = self.split == 'val' and not self.lists
        self.origin = describe_drawn(self.ann_file) if is_drawn else str(self.ann_file)
        if self.split in ('train', None):
            self._listed = [image['file_name'] for image in coco.images]
        found: Objects = coco
        if self.split:
            root = Path(self.data_root or '')
            found = coco.divide(folder, self.seed, self.drawn, self.lists, root)[0][self.split]
        if self.skip_unlabelled:
            found.skip_unlabelled()
        return found

    @cached_property
    def left_out(self) -> list[LeftOut]:
        """It searches the image folder, which training has no need to wait for."""
        folder = Path(self.data_prefix['img'])
        unlisted = self._listed and unlisted_images(Path(self.ann_file), folder, self._listed)
        names = (os.path.relpath(folder / name, self.data_root or '.') for name in unlisted)
        return [LeftOut('file', name, NOT_LISTED) for name in names] + self._left_out


@DATASETS.register_module()
class ObjectFolderDataset(ObjectDataset):
    """The images under `data_root`, each with a YOLO, Pascal VOC or LabelMe file.

    Args:
        layout: 'YOLO', 'Pascal VOC' or 'LabelMe'.
        split: 'train', 'val', 'test' or 'all'.
        names: The classes by number, for YOLO labels that come with no names.
    """

    def __init__(
        self, layout: str, split: str, names: Sequence[str] | None = None, **options: Any
    ) -> None:
        self.layout, self.names = layout, names and tuple(names)
        super().__init__(split=split, data_prefix={'img': ''}, **options)

    @property
    def label_source(self) -> tuple[Any, ...]:
        flags = self.ignore_exif, self.crowds_are_objects
        return str(self.data_root), self.layout, self.names, *flags

    def read_objects(self) -> Objects:
        folder = ObjectFolder(*self.label_source)
        splits, source, *_ = folder.divide(self.seed, self.drawn, self.skip_unlabelled)
        chosen, self.origin = choose_splits(str(self.split), splits, source, folder.path)
        found = folder.part([image for split in chosen for image in splits[split]])
        found.problems += folder.problems
        if 'train' in chosen:  # so that the files that belong to no split are named once
            found.left_out += folder.left_out
        return found
