"""Pieces of pipelines that configs share."""

from typing import Any


def timm_test_pipeline(size: int, crop_ratio: float) -> list[dict[str, Any]]:
    """The steps that give a classifier the same pixels as timm's bicubic test transform."""
    edge = int(size / crop_ratio)
    return [
        dict(
            type='LoadImageFromFile',
            imdecode_backend='pillow',
            color_type='color_ignore_orientation',
        ),
        dict(type='ResizeEdge', scale=edge, backend='pillow', interpolation='bicubic'),
        dict(type='RoundedCenterCrop', crop_size=size),
        dict(type='PackInputs'),
    ]
