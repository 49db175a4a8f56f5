"""What an exported file says about its model."""

from typing import Any

from mmengine.config import Config

from rdnet_mm import __version__
from rdnet_mm.cfg.walk import plain, type_name
from rdnet_mm.engine.checkpoints.load import FORMAT
from rdnet_mm.engine.predictor import test_steps
from rdnet_mm.tasks import task_of


def describe(cfg: Config, model: Any) -> dict[str, Any]:
    """The metadata of an exported file: how to prepare an image, and what the classes are."""
    settings = cfg.model.get('data_preprocessor') or cfg.get('data_preprocessor') or {}
    steps = test_steps(cfg)
    swaps = [step for step in steps if type_name(step) == 'SwapRedAndBlue']
    to_rgb = (len(swaps) + any(map(settings.get, ('bgr_to_rgb', 'to_rgb')))) % 2
    resize = [
        {key: value for key, value in step.items() if key != '_scope_'} | {'type': type_name(step)}
        for step in steps[1:-1]
        if step not in swaps
    ]
    preprocessing = {
        'channel_order': 'RGB' if to_rgb else 'BGR',
        'mean': settings.get('mean'),
        'std': settings.get('std'),
        'resize': resize,
        'pad_to_multiple_of': settings.get('pad_size_divisor', 1),
        'window': cfg.model.get('test_cfg') if task_of(cfg).has_window else None,
    }
    versions = {'format_version': FORMAT, 'rdnet_mm_version': __version__}
    return plain({**versions, 'dataset_meta': model.dataset_meta, 'preprocessing': preprocessing})
