"""mmdet's COCO metric, against the files that the data set read."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from functools import cache
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import mmengine
from mmdet.datasets.api_wrappers import COCO
from mmdet.evaluation import CocoMetric
from mmdet.registry import METRICS
from mmengine.logging import print_log
from terminaltables import AsciiTable
from torch import Tensor

from rdnet_mm.data.coco_scores import STATS, SparseCocoEval, outlined_only
from rdnet_mm.data.formats.coco import COCO_LIMIT, CocoFile, most_objects, run_lengths
from rdnet_mm.data.formats.object_folder import ObjectFolder
from rdnet_mm.data.objects import Objects
from rdnet_mm.errors import UserError, some


@METRICS.register_module()
class CocoFileMetric(CocoMetric):
    """`CocoMetric` that scores each image against the labels that its data set read.

    Where an image has more objects than COCO's protocol counts, or was predicted in tiles, every
    detection is counted.

    Args:
        ann_file: The truth for samples that name no file, or one with no annotations.
        classwise: True adds each class's AP to the results. False leaves out the table of them.
        crowds_are_objects: Disregard `iscrowd` in `ann_file`.
    """

    metrics: list[str]

    def __init__(
        self,
        ann_file: str | None = None,
        classwise: bool | None = None,
        crowds_are_objects: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(classwise=classwise, **options)
        if unknown := [item for item in self.metric_items or () if item not in STATS]:
            raise UserError(f'`metric_items` has {some(unknown)}. Choose from {some(STATS, 12)}.')
        self.default_file = ann_file and (str(ann_file), crowds_are_objects)
        self._read = cache(_open)
        self._coco_api = COCO()  # so that mmdet looks for no truth in the samples

    def process(self, data_batch: Any, data_samples: Sequence[Mapping[str, Any]]) -> None:
        for sample in data_samples:
            found = dict(sample['pred_instances'])
            if isinstance(found.get('masks'), Tensor):
                found['masks'] = list(map(run_lengths, found['masks'].byte().cpu().numpy()))
            super().process(data_batch, [{**sample, 'pred_instances': found}])
            if not (source := sample.get('label_source') or self.default_file):
                raise UserError('CocoFileMetric needs a CocoFileDataset, or else an `ann_file`.')
            self.results[-1][0].update(label_source=tuple(source), tiled=sample.get('tiled'))

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        kinds = [kind for kind in self.metrics if kind in ('bbox', 'segm') and not self.format_only]
        if 'segm' in kinds and 'masks' not in results[0][1]:
            raise UserError("The evaluator asks for 'segm', but the model predicts no masks.")
        truth, results = self._truth(results)
        self.cat_ids = [category['id'] for category in truth['categories']]
        self.img_ids = [image['id'] for image in truth['images']]
        scores = self._stock_scores(truth, results, [m for m in self.metrics if m not in kinds])
        if not kinds:
            return scores
        count_all = any(image['tiled'] for image, _ in results) or _is_dense(truth)
        with TemporaryDirectory() as folder:
            prefix = self.outfile_prefix or f'{folder}/results'
            files = self.results2json([found for _, found in results], prefix)
            for kind in kinds:
                scores |= self._scores(kind, truth, mmengine.load(files[kind]), count_all)
        return scores

    def _truth(self, results: list[Any]) -> tuple[dict[str, Any], list[Any]]:
        """The tested images as one COCO file, and `results` under the ids that they have in it."""
        tested = defaultdict[Any, dict[Any, Any]](dict)
        for image, _ in results:
            tested[image['label_source']][image['img_id']] = image
        files = {source: self._labels_for(source, images) for source, images in tested.items()}
        categories = next(iter(files.values())).categories
        # The ids of several files may collide, and mmdet's fast recall misreads ids that are text.
        is_text = isinstance(results[0][0]['img_id'], str)
        renumber = len(files) > 1 or (is_text and 'proposal_fast' in self.metrics)
        ids: dict[Any, Any] = {}
        images, renumbered = [], []
        for image, found in results:
            if (key := (image['label_source'], image['img_id'])) not in ids:
                ids[key] = len(ids) + 1 if renumber else image['img_id']
                images.append({'id': ids[key], 'width': image['width'], 'height': image['height']})
                renumbered.append((image, {**_named(found, len(categories)), 'img_id': ids[key]}))
        annotations: list[dict[str, Any]] = []
        for source, file in files.items():
            same = {a['id']: b['id'] for a, b in zip(file.categories, categories, strict=True)}
            for annotation in file.annotations:
                number, category = ids[source, annotation['image_id']], annotation['category_id']
                place = {'image_id': number, 'category_id': same[category]}
                annotations.append({**annotation, **place, 'id': len(annotations) + 1})
        truth = {'info': {}, 'images': images, 'categories': categories, 'annotations': annotations}
        return truth, renumbered

    def _labels_for(self, source: tuple[Any, ...], tested: Mapping[Any, Any]) -> Objects:
        """The truth for the `tested` images, which are given by id."""
        labels, other = self._read(source), self.default_file
        if other and Path(other[0]).is_file() and not labels.path.samefile(other[0]):
            if isinstance(labels, CocoFile) and not labels.instances:  # it only lists the images
                labels = self._read(other)
            else:
                print_log(
                    f'Scoring against {labels.path}, which the images come from, not the '
                    f"evaluator's {other[0]}.",
                    'current',
                )
        found = labels.part(tested)
        for image in found.images:
            if not (image['width'] and image['height']):
                image.update({side: tested[image['id']][side] for side in ('width', 'height')})
        found.select(self.dataset_meta['classes'], training=False)
        found.drop_unusable(scoring=True)
        return found

    def _stock_scores(
        self, truth: dict[str, Any], results: list[Any], metrics: list[str]
    ) -> dict[str, float]:
        """The recall of proposals, and `format_only`, as mmdet does them."""
        if not metrics:
            return {}
        asked, self.metrics, self._coco_api = self.metrics, metrics, _indexed(truth)
        try:
            return dict(super().compute_metrics(results))
        finally:
            self.metrics = asked

    def _scores(
        self, kind: str, truth: dict[str, Any], found: list[dict[str, Any]], count_all: bool
    ) -> dict[str, float]:
        if kind == 'segm':
            truth, found = outlined_only(truth, found)
            # pycocotools would take a mask's area from its box.
            found = [{key: value for key, value in f.items() if key != 'bbox'} for f in found]
        coco = _indexed(truth)
        with redirect_stdout(StringIO()):
            detections = coco.loadRes(found) if found else _indexed({**truth, 'annotations': []})
        evaluation = SparseCocoEval(
            coco, detections, kind, self.iou_thrs, self.proposal_nums, count_all
        )
        overall = evaluation.scores()
        by_class = {c['name']: evaluation.class_scores(c['id']) for c in truth['categories']}
        self._log(kind, overall, by_class)
        scores = {f'{kind}_{item}': overall[item] for item in self.metric_items or STATS[:6]}
        if self.classwise:
            scores = {f'{name}_precision': row[0] for name, row in by_class.items()} | scores
        return {name: round(score, 3) for name, score in scores.items()}

    def _log(self, kind: str, overall: dict[str, float], by_class: dict[str, list[float]]) -> None:
        if self.classwise is not False:
            rows = [[name, *(str(round(ap, 3)) for ap in row)] for name, row in by_class.items()]
            table = AsciiTable([['category', *STATS[:6]], *rows]).table
            print_log(f'{kind} results by class:\n{table}', 'current')
        recalls = '  '.join(f'{item}: {overall[item]:.3f}' for item in STATS[6:])
        print_log(f'{kind} recall: {recalls}', 'current')
        precisions = ' '.join(f'{overall[item]:.3f}' for item in STATS[:6])
        print_log(f'{kind}_mAP_copypaste: {precisions}', 'current')


def _open(source: tuple[Any, ...]) -> CocoFile | ObjectFolder:
    return ObjectFolder(*source) if Path(source[0]).is_dir() else CocoFile(*source)


def _named(found: dict[str, Any], classes: int) -> dict[str, Any]:
    """The detections that have a class. A head may have more outputs than there are classes."""
    (kept,) = (found['labels'] < classes).nonzero()
    return {
        key: [column[i] for i in kept] if isinstance(column, list) else column[kept]
        for key, column in found.items()
        if key != 'img_id'
    }


def _indexed(dataset: dict[str, Any]) -> COCO:
    coco = COCO()
    coco.dataset = dataset
    with redirect_stdout(StringIO()):
        coco.createIndex()
    return coco


def _is_dense(truth: dict[str, Any]) -> bool:
    """Whether COCO's limit would count objects that were found as missed. Says so if it would."""
    objects = most_objects(truth['annotations'])
    if objects > COCO_LIMIT:
        note = f"An image has {objects:,} objects, so every detection counts, not COCO's"
        print_log(f'{note} {COCO_LIMIT}.', 'current')
    return objects > COCO_LIMIT
