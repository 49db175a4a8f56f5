"""pycocotools' evaluation, made fast and lean enough for images with thousands of objects."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import redirect_stdout
from io import StringIO
from typing import Any

import numpy as np
from pycocotools import mask
from pycocotools.cocoeval import COCOeval

from rdnet_mm.data.formats.coco import COCO_LIMIT, most_objects

#: The names that mmdet gives to `COCOeval.stats`.
STATS = (
    *('mAP', 'mAP_50', 'mAP_75', 'mAP_s', 'mAP_m', 'mAP_l'),
    *('AR@100', 'AR@300', 'AR@1000', 'AR_s@1000', 'AR_m@1000', 'AR_l@1000'),
)


class SparseCocoEval(COCOeval):
    """Makes `COCOeval`'s matches, but visits only the pairs that overlap.

    `COCOeval` keeps a matrix of all pairs for each image, and walks it forty times in Python.

    Args:
        thresholds: The IoU thresholds.
        limits: Three numbers of detections for each image and class, as mmdet's `proposal_nums`.
        count_all: Count every detection in each AP, in place of the protocol's first hundred.
    """

    def __init__(
        self,
        truth: Any,
        found: Any,
        kind: str,
        thresholds: Sequence[float],
        limits: Sequence[int],
        count_all: bool,
    ) -> None:
        super().__init__(truth, found, kind)
        self.params.iouThrs, self.params.maxDets = np.atleast_1d(thresholds), sorted(limits)
        if count_all:
            self.params.maxDets[-1] = max(*limits, most_objects(found.anns.values()))
        self.count_all = count_all

    def scores(self) -> dict[str, float]:
        """Run the evaluation. A score is -1 where there is no object to find."""
        with redirect_stdout(StringIO()):
            self.evaluate()
            self.accumulate()
            self.summarize()
        scores = dict(zip(STATS, self.stats.tolist(), strict=True))
        if self.count_all or COCO_LIMIT not in self.params.maxDets:
            scores['mAP'] = _mean(self.eval['precision'][..., 0, -1], default=-1)
        return scores

    def class_scores(self, category: int) -> list[float]:
        """The first six of `STATS` for one category, with NaN where it has no object."""
        # (threshold, recall, area)
        precision = self.eval['precision'][:, :, self.params.catIds.index(category), :, -1]
        at = [np.isclose(self.params.iouThrs, threshold) for threshold in (0.5, 0.75)]
        parts = precision[..., 0], *(precision[rows, :, 0] for rows in at), *precision.T[1:]
        return [_mean(part, default=np.nan) for part in parts]

    def computeIoU(self, image: int, category: int) -> list[tuple[int, int, float]]:
        """(detection, object, IoU) for each pair that can match. Detections go by their score."""
        ious = np.asarray(super().computeIoU(image, category))
        if not ious.size:
            return []
        rows, columns = np.nonzero(ious >= min(*self.params.iouThrs, 1 - 1e-10))
        return list(zip(rows.tolist(), columns.tolist(), ious[rows, columns].tolist(), strict=True))

    def evaluateImg(
        self, image: int, category: int, areas: Sequence[float], limit: int
    ) -> dict[str, Any] | None:
        """What `accumulate` reads of one image, category and range of areas."""
        objects = self._gts[image, category]
        found = sorted(self._dts[image, category], key=lambda d: -d['score'])[:limit]
        if not objects and not found:
            return None
        low, high = areas
        ignored = [bool(o['ignore']) or not low <= o['area'] <= high for o in objects]
        # Each detection, by falling score, takes its best unmatched object. Ignored ones come last.
        pairs = sorted(
            self.ious[image, category], key=lambda p: (p[0], ignored[p[1]], -p[2], -p[1])
        )
        matched = np.zeros((len(self.params.iouThrs), len(found)), dtype=bool)
        excused = np.zeros_like(matched)
        for row, threshold in enumerate(self.params.iouThrs.clip(max=1 - 1e-10).tolist()):
            taken = set()
            for detection, index, iou in pairs:
                if iou >= threshold and index not in taken and not matched[row, detection]:
                    matched[row, detection], excused[row, detection] = True, ignored[index]
                    if not objects[index]['iscrowd']:
                        taken.add(index)
        outside = np.array([not low <= d['area'] <= high for d in found], dtype=bool)
        return {
            'dtScores': [d['score'] for d in found],
            'dtMatches': matched,
            'dtIgnore': excused | (~matched & outside),
            'gtIgnore': np.array(ignored, dtype=bool),
        }


def outlined_only(
    truth: dict[str, Any], found: list[dict[str, Any]]
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Drop the objects that have no mask from `truth`, and their detections from `found`."""
    groups = defaultdict(list)
    for annotation in truth['annotations']:
        groups[annotation['image_id'], annotation['category_id']].append(annotation)
    mixed = {key: group for key, group in groups.items() if any(a['maskless'] for a in group)}

    def is_maskless(detection: dict[str, Any]) -> bool:
        if not (group := mixed.get((detection['image_id'], detection['category_id']))):
            return False
        boxes = np.array([annotation['bbox'] for annotation in group], dtype=float)
        (overlaps,) = mask.iou(np.array([detection['bbox']]), boxes, [0] * len(group))
        return overlaps.max() >= 0.5 and group[overlaps.argmax()]['maskless']

    outlined = [annotation for annotation in truth['annotations'] if not annotation['maskless']]
    return {**truth, 'annotations': outlined}, [f for f in found if not is_maskless(f)]


def _mean(precision: np.ndarray, default: float) -> float:
    known = precision[precision > -1]
    return float(known.mean()) if known.size else default
