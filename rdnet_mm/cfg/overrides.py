"""Apply the command line's options to a config, for any of the three toolboxes."""

import re
from collections.abc import Iterator, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

from mmengine.config import Config, ConfigDict
from mmengine.device import get_device

from rdnet_mm.cfg.walk import SPLITS, coco_datasets, datasets, has_mask_head, nodes, type_name
from rdnet_mm.data.formats.coco import COCO_LIMIT
from rdnet_mm.engine.evaluation.result_files import SaveMasksHook, SavePicturesHook
from rdnet_mm.errors import UserError

_VISUALIZERS = {
    'mmseg': 'SegLocalVisualizer',
    'mmdet': 'DetLocalVisualizer',
    'mmpretrain': 'UniversalVisualizer',
}


def dataloaders(cfg: Config) -> Iterator[ConfigDict]:
    return filter(None, (cfg.get(f'{split}_dataloader') for split in SPLITS))


def set_data_root(cfg: Config, root: str) -> None:
    """Point every data set at `root`, and the evaluators' annotation files with them."""
    root = str(Path(root).expanduser())
    for split in SPLITS:
        loader = cfg.get(f'{split}_dataloader')
        for dataset in datasets(loader) if loader else ():
            old, file = Path(dataset.get('data_root') or ''), dataset.get('ann_file')
            dataset['data_root'] = root
            for metric in nodes(cfg.get(f'{split}_evaluator')):
                if file and Path(metric.get('ann_file') or '') == old / file:
                    metric['ann_file'] = str(Path(root, file))
    if 'data_root' in cfg:
        cfg.data_root = root


def set_pretrained(cfg: Config, source: str) -> None:
    """Start from `source` in the backbone, or for 'none' from random weights."""
    if 'backbone' not in cfg.model:
        raise UserError('--pretrained needs `model.backbone`, which this config lacks.')
    cfg.load_from = None  # it would overwrite the backbone
    cfg.model.pop('pretrained', None)
    cfg.model.backbone.init_cfg = (
        None if source.lower() == 'none' else {'type': 'Pretrained', 'checkpoint': source}
    )


def set_resume(cfg: Config, checkpoint: str | None) -> None:
    """Resume from `checkpoint`, or from the work folder's latest if it has any."""
    if not checkpoint and cfg.get('runner_type', 'RecipeRunner') == 'RecipeRunner':
        cfg.resume = 'auto'  # a first start still needs the config's `load_from`
    else:
        cfg.resume, cfg.load_from = True, checkpoint


def set_batch(cfg: Config, ranks: int, batch_size: int | None, total_batch: int | None) -> None:
    """Limit a device's batch, or change the total and scale the learning rate with it."""
    loader, auto_scale = cfg.train_dataloader, cfg.get('auto_scale_lr') or {}
    if auto_scale.get('enable'):
        if total_batch:
            raise UserError(
                '--total-batch and --auto-scale-lr both set the learning rate. Use one.'
            )
    elif batch_size or total_batch:
        stated = cfg.get('total_batch')
        cfg.total_batch = total_batch or stated or loader.batch_size * ranks
        if total_batch:
            designed_for = stated or auto_scale.get('base_batch_size') or loader.batch_size * ranks
            scale_lr(cfg, total_batch / designed_for)
            if 'base_batch_size' in auto_scale:
                auto_scale['base_batch_size'] = total_batch
    if batch_size:
        loader.batch_size = batch_size
        if other := cfg.get('val_dataloader'):
            other.batch_size = min(other.get('batch_size', 1), batch_size)


def scale_lr(cfg: Config, factor: float) -> None:
    cfg.optim_wrapper.optimizer.lr *= factor
    for scheduler in nodes(cfg.get('param_scheduler')):
        if type_name(scheduler).endswith('LR'):
            for key in scheduler.keys() & {'eta_min', 'eta_max'}:
                scheduler[key] = scheduler[key] and float(f'{scheduler[key] * factor:.12g}')


def set_amp(cfg: Config, enabled: bool) -> None:
    wrapper = cfg.optim_wrapper
    kind = type_name(wrapper) or 'OptimWrapper'
    if kind not in ('OptimWrapper', 'AmpOptimWrapper', 'AutoAmpOptimWrapper'):
        raise UserError(f'--amp and --no-amp do not apply to {kind}. Edit `optim_wrapper`.')
    if not enabled:
        wrapper.update(type='AutoAmpOptimWrapper', dtype='float32')
    elif kind == 'OptimWrapper':
        wrapper.type = 'AmpOptimWrapper'
    elif wrapper.get('dtype') == 'float32':
        wrapper.update(type='AutoAmpOptimWrapper', dtype='auto')


def set_loader_defaults(cfg: Config, pin_memory: bool = True, persistent: bool = True) -> None:
    """Give classifiers the loaders that mmpretrain's tools do, then apply the two switches."""
    for loader in dataloaders(cfg):
        if cfg.get('default_scope') == 'mmpretrain':
            loader.setdefault('collate_fn', {'type': 'default_collate'})
            loader.setdefault('pin_memory', get_device() != 'cpu')
            loader.setdefault('persistent_workers', True)
        if not pin_memory:
            loader.pin_memory = False
        if not persistent or not loader.get('num_workers'):
            loader.persistent_workers = False


def check_evaluators(cfg: Config, options: Sequence[str]) -> None:
    """Refuse `--cfg-options` that give an evaluator another COCO file than its data set's."""
    for split in SPLITS:
        files = [file.resolve() for _, file in coco_datasets(cfg, [split])]
        if files and any(re.match(rf'{split}_evaluator\b[^=]*ann_file=', o) for o in options):
            for metric in nodes(cfg[f'{split}_evaluator']):
                if (file := metric.get('ann_file')) and Path(file).resolve() not in files:
                    raise UserError(
                        f'The images come from {files[0]}, so they cannot be scored against '
                        f'{file}. Set `{split}_dataloader.dataset.ann_file`: the evaluator follows.'
                    )


def enable_drawing(cfg: Config, folder: str | None, show: bool, wait: float, interval: int) -> None:
    """Have the config's visualizer draw the predictions into `folder`, in a window, or both."""
    stock = cfg.get('default_hooks', {}).get('visualization')
    if not cfg.get('visualizer'):
        cfg.visualizer = {'type': _VISUALIZERS[cfg.default_scope]}
    if show:
        if stock is None:
            raise UserError('--show needs `default_hooks.visualization` in the config.')
        switch = 'enable' if cfg.default_scope == 'mmpretrain' else 'draw'
        stock.update({switch: True}, show=True, wait_time=wait, interval=interval)
    if folder:
        least = {'pred_score_thr': stock['score_thr']} if 'score_thr' in (stock or {}) else {}
        _add_hook(cfg, SavePicturesHook, out_dir=folder, interval=interval, **least)


def _add_hook(cfg: Config, kind: type, **arguments: Any) -> None:
    cfg.custom_hooks = [*(cfg.get('custom_hooks') or ()), {'type': kind.__name__, **arguments}]


def enable_tta(cfg: Config) -> None:
    """Test with the config's augmentations, or with horizontal flips if it names none."""
    if cfg.default_scope == 'mmdet' and has_mask_head(cfg):
        raise UserError('mmdet cannot merge masks over augmentations. Test without --tta.')
    for dataset in datasets(cfg.test_dataloader):
        dataset['pipeline'] = cfg.get('tta_pipeline') or _with_flips(dataset['pipeline'])
    if 'data_preprocessor' in cfg:
        cfg.model.setdefault('data_preprocessor', cfg.pop('data_preprocessor'))
    cfg.model = ConfigDict(**(cfg.get('tta_model') or _merger(cfg)), module=cfg.model)


def _merger(cfg: Config) -> dict[str, Any]:
    if cfg.default_scope != 'mmdet':
        return {'type': 'SegTTAModel' if cfg.default_scope == 'mmseg' else 'AverageClsScoreTTA'}
    limits = cfg.model.get('test_cfg') or {}
    most = (limits.get('rcnn') or limits).get('max_per_img', COCO_LIMIT)
    nms = {'type': 'nms', 'iou_threshold': 0.5}
    return {'type': 'DetTTAModel', 'tta_cfg': {'nms': nms, 'max_per_img': most}}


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
    """Write the predictions as each toolbox does: a folder of masks, or a pickle."""
    metrics = cfg.test_evaluator if isinstance(cfg.test_evaluator, list) else [cfg.test_evaluator]
    if cfg.default_scope != 'mmseg':
        if not out.endswith(('.pkl', '.pickle')):
            raise UserError(f'--out {out} must be a .pkl file.')
        kind = 'DumpDetResults' if cfg.default_scope == 'mmdet' else 'DumpResults'
        cfg.test_evaluator = [*metrics, {'type': kind, 'out_file_path': out}]
    elif type_name(metrics[0]) == 'IoUMetric' and not metrics[0].get('format_only'):
        _add_hook(cfg, SaveMasksHook, out_dir=out)
    else:  # it writes a benchmark's own format
        metrics[0].update(output_dir=out, keep_results=True)
