"""Check an exported detector against the methods that `predict` runs.

The final lists cannot simply be compared. Where two scores tie, rounding decides which box top-k or
NMS keeps, and all that follows differs. So each of three steps starts from the file's own result of
the step before: the proposals, the detections, and the masks. Each row of the file must be one of
PyTorch's candidates, and a row that only one side kept must be explained by a tie.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from mmdet.structures import DetDataSample
from mmengine.config import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor

from rdnet_mm.analysis.exported import load_exported, load_probed
from rdnet_mm.ops.detection.boxes import areas, iou
from rdnet_mm.ops.detection.paste import paste_masks
from rdnet_mm.tasks.det.export.operators import ABSENT
from rdnet_mm.tasks.export import Mismatch

#: The name of the score threshold in the file.
THRESHOLD = 'score_threshold'
PROBES = 'proposals', 'proposal_scores'
#: A box's error is a fraction of this many pixels, so a tolerance of 1e-3 is a tenth of a pixel.
BOX_SCALE = 100
#: The most masks that are pasted into each image.
MOST_MASKS = 16


class Rows(NamedTuple):
    boxes: Tensor
    scores: Tensor
    labels: Tensor


class Selection(NamedTuple):
    """How rows were chosen: the settings of NMS, and the other scores at which lists were cut."""

    cfg: Any
    cuts: Sequence[float]


@dataclass
class Tally:
    """The rows of each kind that were compared and were wrong, and the others' largest error."""

    tolerance: float
    compared: Counter[str] = field(default_factory=Counter)
    wrong: Counter[str] = field(default_factory=Counter)
    error: float = 0.0

    def add(self, kind: str, right: Tensor) -> None:
        self.compared[kind] += len(right)
        self.wrong[kind] += int((~right).sum())

    def judge(self) -> None:
        # Rounding can also move a box to another pyramid level or sampling grid. That is about as
        # rare as the rounding is small.
        for kind, count in self.compared.items():
            if self.wrong[kind] > min(1 + 5 * self.tolerance * count, count / 10):
                raise Mismatch(
                    f'Of {count} {kind}, {self.wrong[kind]} differ between the export and PyTorch.'
                )


def check_detector(file: Path, model: Any, trials: Sequence[Tensor], tolerance: float) -> float:
    """Raise `Mismatch` unless the file detects what `model` does. Returns the largest error.

    A random image may have many detections or none, depending on the training. So the graph also
    runs with score thresholds of 0 and 1, which give both cases for any model.
    """
    (run, _), probed = load_exported(file, '.onnx'), load_probed(file, THRESHOLD, PROBES)
    head, tally = model.roi_head, Tally(tolerance)
    for noise in trials:
        images, maps, sample = _run_trunk(model, noise)
        *outputs, boxes, scores = probed(images, 0)
        boxes, scores = boxes[scores != ABSENT], scores[scores != ABSENT]
        proposals = Rows(boxes, scores, torch.zeros(len(scores)))
        _check_proposals(tally, proposals, model.rpn_head, maps, sample)

        by_threshold = [(0, outputs)]
        if noise is trials[0]:
            by_threshold += [(head.test_cfg.score_thr, list(run(images)))]
            by_threshold += [(1, list(probed(images, 1)[: len(outputs)]))]
        inputs = maps, [sample.metainfo], [InstanceData(bboxes=boxes)]
        candidates = _candidates(*head.predict_bbox(*inputs, None))
        for threshold, results in by_threshold:
            if len(lengths := set(map(len, results))) > 1:
                raise Mismatch(f"The export's outputs have different lengths: {sorted(lengths)}.")
            cfg, found = ConfigDict(head.test_cfg, score_thr=threshold), Rows(*results[:3])
            expected = _rows(*head.predict_bbox(*inputs, cfg))
            kind = f'detections that score above {threshold}'
            _compare(tally, kind, found, expected, candidates, Selection(cfg, [threshold]))
            if head.with_mask:
                tally.add('masks', _masks_agree(results[3], found, head, maps, sample, tolerance))
    tally.judge()
    if not tally.compared['detections that score above 0']:
        raise Mismatch('The model proposes no boxes, so its export cannot be checked.')
    return tally.error


def _run_trunk(model: Any, noise: Tensor) -> tuple[Tensor, Any, DetDataSample]:
    """The file's input, and the feature maps that `predict` makes of the same image."""
    preprocessor, (height, width) = model.data_preprocessor, noise.shape[2:]
    pixels = noise[0] * getattr(preprocessor, 'std', 1) + getattr(preprocessor, 'mean', 0)
    sizes = {'img_shape': (height, width), 'ori_shape': (height, width), 'scale_factor': (1.0, 1.0)}
    batch = preprocessor({'inputs': [pixels], 'data_samples': [DetDataSample(metainfo=sizes)]})
    padded = batch['inputs']
    images = padded[:, :, :height, :width].contiguous()
    return images, model.extract_feat(padded), batch['data_samples'][0]


def _check_proposals(tally: Tally, found: Rows, head: Any, maps: Any, sample: Any) -> None:
    (logits, deltas), cfg, metas = head(maps), head.test_cfg, [sample.metainfo]
    expected, candidates = (
        _rows(*head.predict_by_feat(logits, deltas, batch_img_metas=metas, cfg=settings))
        for settings in (cfg, ConfigDict(nms=None, max_per_img=None))
    )
    crowded = [level.flatten() for level in logits if level.numel() > cfg.nms_pre]
    cuts = [float(level.topk(cfg.nms_pre).values[-1].sigmoid()) for level in crowded]
    _compare(tally, 'proposals', found, expected, candidates, Selection(cfg, cuts))


def _rows(instances: InstanceData) -> Rows:
    return Rows(instances.bboxes, instances.scores, instances.labels)


def _candidates(raw: InstanceData) -> Rows:
    """A row for each proposal and class, from a box head's results before NMS."""
    scores = raw.scores[:, :-1]
    boxes = raw.bboxes.unflatten(1, (-1, 4)).expand(*scores.shape, 4)
    labels = torch.arange(scores.shape[1]).expand_as(scores)
    return Rows(boxes.flatten(0, 1), scores.flatten(), labels.flatten())


def _compare(
    tally: Tally, kind: str, found: Rows, expected: Rows, candidates: Rows, selection: Selection
) -> None:
    top = float(candidates.scores.max()) if len(candidates.scores) else 1.0

    def points(rows: Rows) -> Tensor:
        """Two rows are the same if these differ by no more than the tolerance."""
        return torch.column_stack([rows.boxes / BOX_SCALE, rows.scores / top, rows.labels])

    errors = _distances_to_nearest(points(found), points(candidates))
    real = errors <= tally.tolerance
    error = max(errors[real].tolist(), default=0.0)
    tally.error = max(tally.error, error)
    real[selection.cfg.max_per_img :] = False

    tie = (4 * error + 1e-6) * top  # rounding could put scores this close in either order
    same = torch.cdist(points(found), points(expected), p=torch.inf) <= tally.tolerance
    kept = _explained(found, expected, same, selection, tie, tally.tolerance)
    missed = _explained(expected, found, same.T, selection, tie, tally.tolerance)[~same.any(dim=0)]
    tally.add(kind, torch.cat([real & kept, missed]))


def _distances_to_nearest(points: Tensor, others: Tensor) -> Tensor:
    if not len(others):
        return torch.full([len(points)], torch.inf)
    return torch.cat([torch.cdist(part, others, p=torch.inf).amin(1) for part in points.split(64)])


def _explained(
    rows: Rows, others: Rows, same: Tensor, selection: Selection, tie: float, tolerance: float
) -> Tensor:
    """Which `rows` are among `others`, or could be missing from them by rounding alone."""
    excess = iou(rows.boxes, others.boxes) - selection.cfg.nms['iou_threshold']
    rivals = (rows.labels[:, None] == others.labels) & (rows.scores[:, None] <= others.scores + tie)
    # A rival that both sides kept can only have suppressed a row right at the IoU threshold.
    suppressed = rivals & (excess > -tolerance) & (~same.any(dim=0) | (excess < tolerance))
    cut = ((rows.scores[:, None] - torch.tensor(selection.cuts)).abs() <= tie).any(dim=1)
    if len(others.scores) >= selection.cfg.max_per_img:
        cut |= rows.scores <= others.scores.min() + tie
    return (same | suppressed).any(dim=1) | cut


def _masks_agree(
    masks: Tensor, found: Rows, head: Any, maps: Any, sample: Any, tolerance: float
) -> Tensor:
    """For some of the detections, whether `predict` pastes the same mask inside the box."""
    rows = (areas(found.boxes) > 0).nonzero()[:, 0]
    if not len(rows):
        return torch.ones(0, dtype=torch.bool)
    rows = rows[:: -(-len(rows) // MOST_MASKS)]
    masks, boxes, labels = masks[rows], found.boxes[rows], found.labels[rows]
    # At the median, even the flat masks of an untrained model have an outline to compare.
    level, own_cfg = float(masks.nanmedian().nan_to_num()), head.test_cfg
    head.test_cfg = ConfigDict(own_cfg, mask_thr_binary=max(level, 0))
    try:
        detections = InstanceData(bboxes=boxes.clone(), labels=labels)
        expected = head.predict_mask(maps, [sample.metainfo], [detections])[0].masks
    finally:
        head.test_cfg = own_cfg
    inside = paste_masks(torch.ones_like(masks), boxes, sample.img_shape, 0.5)
    surely = paste_masks(masks, boxes, sample.img_shape, level + tolerance)
    maybe = paste_masks(masks, boxes, sample.img_shape, level - tolerance)
    return ~(inside & torch.where(expected, ~maybe, surely)).flatten(1).any(dim=1)
