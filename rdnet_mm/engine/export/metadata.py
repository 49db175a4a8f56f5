"""What an exported file says about its model: all that is needed to reproduce `predict`."""

from collections.abc import Mapping
from dataclasses import asdict
from inspect import signature
from typing import Any

from mmengine.config import Config

from rdnet_mm import __version__
from rdnet_mm.cfg.vetting import without_sources
from rdnet_mm.cfg.walk import plain, type_name
from rdnet_mm.compat.packages import TOOLBOXES
from rdnet_mm.engine.checkpoints.load import FORMAT
from rdnet_mm.engine.evaluation.readers import reader_of
from rdnet_mm.engine.network import built_steps, test_steps, training_shape
from rdnet_mm.tasks import task_of
from rdnet_mm.tasks.exported import graph_support
from rdnet_mm.tasks.transforms import LoadImage

#: The data preprocessors that only reorder the channels, normalise and pad.
_PLAIN_PREPROCESSORS = {
    'ClsDataPreprocessor',
    'DetDataPreprocessor',
    'FastDetDataPreprocessor',
    'ImgDataPreprocessor',
    'SegDataPreProcessor',
}
#: These are stated even if the config leaves them out, so that a reader need not know the defaults.
_ALWAYS_STATED = 'backend', 'edge', 'interpolation', 'keep_ratio'


def describe(cfg: Config, model: Any) -> dict[str, Any]:
    """The metadata of an exported file. docs/export.md explains each key."""
    task = task_of(cfg)
    support = graph_support(task.name)
    return plain(
        {
            'format_version': FORMAT,
            'rdnet_mm_version': __version__,
            'task': task.name,
            'dataset_meta': model.dataset_meta,
            'training_shape': training_shape(cfg) if task.dense else None,
            'preprocessing': _preprocessing(cfg, model),
            'postprocessing': support.postprocessing(model) if support else {},
        }
    )


def _preprocessing(cfg: Config, model: Any) -> dict[str, Any]:
    settings = cfg.model.get('data_preprocessor') or cfg.get('data_preprocessor') or {}
    *steps, last = test_steps(cfg)
    (read, loader), *others = zip(steps, built_steps(cfg, steps), strict=True)
    resize = [_step(cfg, *pair) for pair in others if type_name(pair[0]) != 'SwapRedAndBlue']
    reader, task = reader_of(loader), task_of(cfg)
    swaps = len(others) - len(resize)
    swaps += any(map(settings.get, ('bgr_to_rgb', 'rgb_to_bgr', 'to_rgb')))
    padding = settings.get('test_cfg') or {}  # mmseg's own `size` is only for training
    tiles = task.inference.tiles(cfg)
    window = {'mode': 'slide', **asdict(tiles)} if tiles else {'mode': 'whole'}
    other = None
    if not isinstance(reader, LoadImage):
        other = f'loading step {type_name(read)}'
    elif not type_name(last).startswith('Pack'):
        other = f'step {type_name(last)}'
    elif (kind := type(model.data_preprocessor).__name__) not in _PLAIN_PREPROCESSORS:
        other = f'data preprocessor {kind}'
    return {
        'read': _reading(reader) if isinstance(reader, LoadImage) else None,
        'channel_order': 'RGB' if (swaps + bool(reader.bands)) % 2 else 'BGR',
        'mean': settings.get('mean'),
        'std': settings.get('std'),
        'resize': resize,
        'pad_to_multiple_of': padding.get('size_divisor') or settings.get('pad_size_divisor', 1),
        'pad_to_size': padding.get('size'),
        'pad_value': settings.get('pad_value', settings.get('pad_val', 0)),
        'window': window if task.dense else None,
        'other': other,
    }


def _reading(reader: LoadImage) -> dict[str, Any]:
    """The arguments of `LoadImage`."""
    bands = asdict(reader.bands) if reader.bands else {}
    common = {'color_type': reader.color_type, 'to_float32': reader.to_float32}
    return {**common, 'bands': bands.pop('count', None), **bands}


def _step(cfg: Config, step: Mapping[str, Any], built: Any) -> dict[str, Any]:
    arguments = signature(type(built)).parameters
    stated = {k: getattr(built, k) for k in _ALWAYS_STATED if k in arguments and hasattr(built, k)}
    scope = type(built).__module__.partition('.')[0]
    prefix = f'{scope}.' if scope in TOOLBOXES and scope != cfg.default_scope else ''
    given = {key: value for key, value in without_sources(step).items() if key != '_scope_'}
    return stated | given | {'type': prefix + type_name(step)}
