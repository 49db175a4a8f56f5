"""mmseg's and mmdet's inferencers look a model's name up in their own metafiles only."""

from collections.abc import Iterator
from typing import Any

from mmengine.infer import BaseInferencer

from rdnet_mm.weights.zoo import config_path, zoo


def patch() -> None:
    stock_models = BaseInferencer._get_models_from_metafile

    def models(folder: str) -> Iterator[dict[str, Any]]:
        for name, model in zoo().items():
            yield {'Weights': None, **model, 'Config': str(config_path(name))}
        yield from stock_models(folder)

    BaseInferencer._get_models_from_metafile = staticmethod(models)
