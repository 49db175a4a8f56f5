"""mmdet's COCO data set and metric, for files as people export them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmdet.datasets import CocoDataset
from mmdet.datasets.api_wrappers import COCO
from mmdet.evaluation import CocoMetric
from mmdet.registry import DATASETS, METRICS
from mmengine.logging import print_log
from torch import Tensor

from rdnet_mm.analysis.pictures import palette
from rdnet_mm.data.coco import CocoFile, run_lengths
from rdnet_mm.data.files import held_out
from rdnet_mm.errors import UserError, some


@DATASETS.register_module()
class CocoFileDataset(CocoDataset):
    """`CocoDataset`, where label i is always `metainfo['classes'][i]`.

    Args:
        split: 'train' or 'val' takes that part of a split drawn with `seed`. None takes all.
        crowds_are_objects: Disregard `iscrowd`. Give the metric the same.
    """

    def __init__(
        self,
        *args: Any,
        split: str | None = None,
        seed: int = 0,
        crowds_are_objects: bool = False,
        **options: Any,
    ) -> None:
        self.split, self.seed, self.crowds_are_objects = split, seed, crowds_are_objects
        metainfo = dict(options.get('metainfo') or {})
        if isinstance(metainfo.get('classes'), list | tuple):
            colours = list(map(tuple, palette(len(metainfo['classes'])).tolist()))
            options['metainfo'] = {'palette': colours, **metainfo}
        super().__init__(*args, **options)

    def load_data_list(self) -> list[dict[str, Any]]:
        coco, classes = CocoFile(self.ann_file, self.crowds_are_objects), self.metainfo['classes']
        in_file = [category['id'] for category in coco.categories]
        self.cat_ids = coco.select(classes, training=not self.test_mode)
        self._metainfo['category_ids'] = self.cat_ids  # for `predict`, through the checkpoint
        self.cat2label = {category: label for label, category in enumerate(self.cat_ids)}
        if [i for i in in_file if i in self.cat2label] != [i for i in self.cat_ids if i in in_file]:
            print_log(
                f'Labels follow `metainfo` ({some(classes)}), not the order of {self.ann_file}. '
                "A model trained with mmdet's own CocoDataset follows its training file's order.",
                logger='current',
            )
        coco.locate(Path(self.data_prefix['img']))
        if self.split:
            drawn = held_out((image['file_name'] for image in coco.images), self.seed)
            coco.images = [
                i for i in coco.images if (i['file_name'] in drawn) == (self.split == 'val')
            ]

        by_image, self.cat_img_map = defaultdict(list), defaultdict(list)
        for annotation in coco.annotations:
            by_image[annotation['image_id']].append(annotation)
            self.cat_img_map[annotation['category_id']].append(annotation['image_id'])
        return [
            self.parse_data_info(
                {
                    'raw_img_info': {**image, 'img_id': image['id']},
                    'raw_ann_info': by_image[image['id']],
                }
            )
            for image in coco.images
        ]


@METRICS.register_module()
class CocoFileMetric(CocoMetric):
    """`CocoMetric` for a `CocoFileDataset`. It scores the images that were tested, by class too."""

    def __init__(
        self,
        ann_file: str,
        classwise: bool = True,
        crowds_are_objects: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(classwise=classwise, **options)
        self.file = CocoFile(ann_file, crowds_are_objects)
        self._coco_api = COCO()  # filled once the classes are known

    def process(self, data_batch: Any, data_samples: Sequence[Mapping[str, Any]]) -> None:
        for sample in data_samples:
            found = dict(sample['pred_instances'])
            if isinstance(found.get('masks'), Tensor):
                found['masks'] = list(map(run_lengths, found['masks'].byte().cpu().numpy()))
            super().process(data_batch, [{**sample, 'pred_instances': found}])

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        if 'segm' in self.metrics and 'masks' not in results[0][1]:
            raise UserError("The evaluator asks for 'segm', but the model predicts no masks.")
        by_label = self.file.select(self.dataset_meta['classes'], training=False)
        sizes = {truth['img_id']: truth for truth, _ in results}
        self._coco_api.dataset = {
            'info': {},
            'images': [{'id': image_id, **size} for image_id, size in sizes.items()],
            'categories': self.file.categories,
            'annotations': [dict(a) for a in self.file.annotations if a['image_id'] in sizes],
        }
        self._coco_api.createIndex()
        # COCOeval sorts the categories, and mmdet names its rows as if it had not.
        self.img_ids, self.cat_ids = list(sizes), sorted(by_label)
        place = np.argsort(np.argsort(by_label))
        scores = super().compute_metrics(
            [(truth, {**found, 'labels': place[found['labels']]}) for truth, found in results]
        )
        scores = {name: score for name, score in scores.items() if not name.endswith('_precision')}
        if not scores and not self.format_only:  # nothing was detected, and mmdet gives no score
            names = [metric for metric in self.metrics if metric in ('bbox', 'segm')]
            items = self.metric_items or ('mAP', 'mAP_50', 'mAP_75', 'mAP_s', 'mAP_m', 'mAP_l')
            return {f'{name}_{item}': 0.0 for name in names for item in items}
        return scores
