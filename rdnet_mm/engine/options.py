"""Apply the command-line options whose effect depends on the task to a config."""

from copy import deepcopy
from typing import Any

from mmengine.config import Config, ConfigDict

from rdnet_mm.cfg.walk import SPLITS, datasets, type_name
from rdnet_mm.tasks import find_task, task_of
from rdnet_mm.tasks.base import dump_predictions


def set_loader_defaults(cfg: Config, pin_memory: bool = True, persistent: bool = True) -> None:
    """Add the toolbox's default loader settings, and turn off pinning or persistence if asked."""
    task = find_task(cfg)
    for loader in filter(None, (cfg.get(f'{split}_dataloader') for split in SPLITS)):
        for key, value in task.loader_defaults().items() if task else ():
            loader.setdefault(key, value)
        if not pin_memory:
            loader.pin_memory = False
        if not persistent or not loader.get('num_workers'):
            loader.persistent_workers = False


def enable_drawing(cfg: Config, folder: str | None, show: bool, wait: float, interval: int) -> None:
    """Have the config's visualizer draw the predictions into `folder`, in a window, or both."""
    stock = cfg.get('default_hooks', {}).get('visualization')
    if not cfg.get('visualizer'):
        cfg.visualizer = {'type': task_of(cfg).visualizer}
    options = {'pred_score_thr': stock['score_thr']} if 'score_thr' in (stock or {}) else {}
    if show:
        options.update(show=True, wait_time=wait)
    hook = {'type': 'SavePicturesHook', 'out_dir': folder, 'interval': interval, **options}
    cfg.custom_hooks = [*(cfg.get('custom_hooks') or ()), hook]


def enable_tta(cfg: Config) -> None:
    """Test with the config's augmentations, or with horizontal flips if it names none."""
    # The task is always asked, as it may refuse the model. Another toolbox needs `tta_model`.
    default = task_of(cfg).tta_model(cfg) if find_task(cfg) or not cfg.get('tta_model') else {}
    for dataset in datasets(cfg.test_dataloader):
        dataset['pipeline'] = cfg.get('tta_pipeline') or _with_flips(dataset['pipeline'])
    if 'data_preprocessor' in cfg:
        cfg.model.setdefault('data_preprocessor', cfg.pop('data_preprocessor'))
    cfg.model = ConfigDict(**(cfg.get('tta_model') or default), module=cfg.model)


def _with_flips(pipeline: list[Any]) -> list[Any]:
    steps = deepcopy(pipeline)
    if 'meta_keys' in (pack := steps[-1]):
        pack['meta_keys'] = (*pack['meta_keys'], 'flip', 'flip_direction')
    # Predictions are flipped back within the image, so the padding must stay where it was.
    place = next((i for i, step in enumerate(steps) if type_name(step) == 'Pad'), -1)
    # A flip moves the labels too, and the truth is taken from the first variant.
    flips = [{'type': 'RandomFlip', 'prob': prob} for prob in (0.0, 1.0)]
    variants = [flips, *([step] for step in steps[place:])]
    return [*steps[:place], {'type': 'TestTimeAug', 'transforms': variants}]


def keep_predictions(cfg: Config, out: str) -> None:
    """Write the predictions as the toolbox does: as a folder of masks, or as a pickle."""
    metrics = cfg.test_evaluator if isinstance(cfg.test_evaluator, list) else [cfg.test_evaluator]
    keep = task.keep_predictions if (task := find_task(cfg)) else dump_predictions
    keep(cfg, metrics, out)
