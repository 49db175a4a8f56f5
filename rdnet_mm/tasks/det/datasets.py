"""mmdet's COCO data set, for files as people export them."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from mmdet.datasets import CocoDataset
from mmdet.registry import DATASETS

from rdnet_mm.data.formats.coco import CocoFile, most_objects
from rdnet_mm.data.splits import describe_drawn, held_out
from rdnet_mm.drawing.pictures import palette
from rdnet_mm.errors import UserError

_EMPTY_POLYGON = [0] * 6


@DATASETS.register_module()
class CocoFileDataset(CocoDataset):
    """`CocoDataset`, where label i is always `metainfo['classes'][i]`.

    Each sample names its file in `coco_file`, which is where `CocoFileMetric` finds the truth.
    An object with no outline gets an empty mask, which our runner keeps out of the mask loss.

    Args:
        split: 'train' or 'val' takes that part of a split drawn with `seed`. None takes all.
        crowds_are_objects: Disregard `iscrowd`.

    Attributes:
        objects: How many the images have.
        maskless: How many of them have no outline.
        most_objects: How many the fullest image has.
    """

    def __init__(
        self,
        *args: Any,
        split: str | None = None,
        seed: int = 0,
        crowds_are_objects: bool = False,
        **options: Any,
    ) -> None:
        if split not in ('train', 'val', None):
            raise UserError(f"A COCO file's `split` is 'train', 'val' or None, not {split!r}.")
        self.split, self.seed, self.crowds_are_objects = split, seed, crowds_are_objects
        metainfo = dict(options.get('metainfo') or {})
        if isinstance(metainfo.get('classes'), list | tuple):
            colours = list(map(tuple, palette(len(metainfo['classes'])).tolist()))
            options['metainfo'] = {'palette': colours, **metainfo}
        super().__init__(*args, **options)

    def load_data_list(self) -> list[dict[str, Any]]:
        coco, classes = CocoFile(self.ann_file, self.crowds_are_objects), self.metainfo['classes']
        self.cat_ids = coco.select(classes, training=not self.test_mode)
        self._metainfo['category_ids'] = self.cat_ids  # for `predict`, through the checkpoint
        self.cat2label = {category: label for label, category in enumerate(self.cat_ids)}
        coco.locate(Path(self.data_prefix['img']))
        self.origin = describe_drawn(self.ann_file) if self.split == 'val' else str(self.ann_file)
        if self.split:
            drawn = held_out((image['file_name'] for image in coco.images), self.seed)
            coco.images = [
                i for i in coco.images if (i['file_name'] in drawn) == (self.split == 'val')
            ]

        by_image, self.cat_img_map = defaultdict(list), defaultdict(list)
        for annotation in coco.annotations:
            if annotation['maskless']:
                annotation['segmentation'] = [_EMPTY_POLYGON]
            by_image[annotation['image_id']].append(annotation)
            self.cat_img_map[annotation['category_id']].append(annotation['image_id'])
        objects = [annotation for image in coco.images for annotation in by_image[image['id']]]
        self.objects, self.maskless = len(objects), sum(a['maskless'] for a in objects)
        self.most_objects = most_objects(objects)
        return [
            self.parse_data_info(
                {
                    'raw_img_info': {**image, 'img_id': image['id']},
                    'raw_ann_info': by_image[image['id']],
                }
            )
            for image in coco.images
        ]

    def prepare_data(self, index: int) -> Any:
        data = super().prepare_data(index)
        packed = (data or {}).get('data_samples', [])
        for sample in packed if isinstance(packed, list) else [packed]:  # a list under TTA
            sample.set_metainfo({'coco_file': (str(self.ann_file), self.crowds_are_objects)})
        return data
