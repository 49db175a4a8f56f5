"""NMS and RoIAlign as custom ops, and their translations into standard ONNX operators.

The sizes that depend on the data stay inside the translations, so torch never has to trace them.
The ops are only ever traced, and have no implementation in torch.
"""

from collections.abc import Sequence
from typing import Any

import torch
from onnxscript import FLOAT, INT64
from onnxscript import opset18 as op
from torch import Tensor

#: The score of a row that holds no box. Real scores are probabilities.
ABSENT = -1.0

# `suppress` takes (G, K, 4) boxes and their (G, K) scores. It runs NMS within each group, keeps at
# most `most` boxes of each, and returns the scores with `ABSENT` for all other boxes.
torch.library.define(
    'rdnet_mm_export::suppress', '(Tensor boxes, Tensor scores, float iou, int most) -> Tensor'
)
# `roi_features` is `pyramid_roi_align` for the (R, 4) boxes of one image.
torch.library.define(
    'rdnet_mm_export::roi_features',
    '(Tensor[] maps, Tensor boxes, Tensor levels, float[] scales, int[] size, int samples)'
    ' -> Tensor',
)
suppress = torch.ops.rdnet_mm_export.suppress.default
roi_features = torch.ops.rdnet_mm_export.roi_features.default


@torch.library.register_fake(suppress)
def _suppress_shape(boxes: Tensor, scores: Tensor, iou: float, most: int) -> Tensor:
    return scores.new_empty(scores.shape)


@torch.library.register_fake(roi_features)
def _roi_features_shape(maps: Sequence[Tensor], boxes: Tensor, *options: Any) -> Tensor:
    _, _, size, _ = options
    return boxes.new_empty(boxes.shape[0], maps[0].shape[1], *size)


def _suppress_in_onnx(boxes: FLOAT, scores: FLOAT, iou: float, most: int) -> FLOAT:
    limits = (
        op.Constant(value_ints=[most]),
        op.Constant(value_floats=[iou]),
        op.Constant(value_floats=[ABSENT / 2]),
    )
    triples = op.NonMaxSuppression(boxes, op.Unsqueeze(scores, [1]), *limits)
    kept = op.Gather(triples, op.Constant(value_ints=[0, 2]), axis=1)  # (group, box)
    absent = op.Expand(op.Constant(value_float=ABSENT), op.Shape(scores))
    return op.ScatterND(absent, kept, op.GatherND(scores, kept))


def _roi_features_in_onnx(
    maps: Sequence[FLOAT],
    boxes: FLOAT,
    levels: INT64,
    scales: Sequence[float],
    size: Sequence[int],
    samples: int,
) -> FLOAT:
    zero, one = op.Constant(value_int=0), op.Constant(value_int=1)
    order, features = [], []
    for level, (x, scale) in enumerate(zip(maps, scales, strict=True)):
        rows = op.Reshape(op.NonZero(op.Equal(levels, op.Constant(value_int=level))), [-1])
        found = op.RoiAlign(
            x,
            op.Gather(boxes, rows),
            op.Expand(zero, op.Shape(rows)),
            coordinate_transformation_mode='half_pixel',
            output_height=size[0],
            output_width=size[1],
            sampling_ratio=samples,
            spatial_scale=scale,
        )
        order.append(rows)
        features.append(found)
    positions = op.Range(zero, op.Size(levels), one)
    inverse = op.ScatterElements(levels, op.Concat(*order, axis=0), positions)
    return op.Gather(op.Concat(*features, axis=0), inverse)


TRANSLATIONS: dict[Any, Any] = {suppress: _suppress_in_onnx, roi_features: _roi_features_in_onnx}
