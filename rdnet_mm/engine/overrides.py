"""Apply the command line's options to a config, for any of the three toolboxes."""

from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

from mmengine.config import Config, ConfigDict
from mmengine.device import get_device

from rdnet_mm.engine.configs import SPLITS, datasets, nodes, type_name
from rdnet_mm.errors import UserError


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


def enable_drawing(cfg: Config, folder: str | None, show: bool, wait: float, interval: int) -> None:
    hook = cfg.get('default_hooks', {}).get('visualization')
    if hook is None:
        raise UserError('--show and --show-dir need `default_hooks.visualization` in the config.')
    hook.update(show=show, wait_time=wait, interval=interval)
    folder = folder and str(Path(folder).absolute())  # mmdet would look under the work folder
    if cfg.default_scope == 'mmpretrain':
        hook.update(enable=True, out_dir=folder)
    elif cfg.default_scope == 'mmdet':
        hook.update(draw=True, test_out_dir=folder)
    else:
        hook.draw = True
        if folder:
            cfg.visualizer.save_dir = folder


def enable_tta(cfg: Config) -> None:
    """Test with the config's augmentations, or with horizontal flips if it names none."""
    merge_flips: dict[str, Any] = {
        'mmseg': {'type': 'SegTTAModel'},
        'mmpretrain': {'type': 'AverageClsScoreTTA'},
        'mmdet': {
            'type': 'DetTTAModel',
            'tta_cfg': {'nms': {'type': 'nms', 'iou_threshold': 0.5}, 'max_per_img': 100},
        },
    }
    if cfg.default_scope == 'mmdet' and 'mask_head' in cfg.model.get('roi_head', {}):
        raise UserError('mmdet cannot merge masks over augmentations. Test without --tta.')
    for dataset in datasets(cfg.test_dataloader):
        dataset['pipeline'] = cfg.get('tta_pipeline') or _with_flips(dataset['pipeline'])
    if 'data_preprocessor' in cfg:
        cfg.model.setdefault('data_preprocessor', cfg.pop('data_preprocessor'))
    wrapper = cfg.get('tta_model') or merge_flips[cfg.default_scope]
    cfg.model = ConfigDict(**wrapper, module=cfg.model)


def _with_flips(pipeline: list[Any]) -> list[Any]:
    *steps, pack = deepcopy(pipeline)
    if 'meta_keys' in pack:
        pack['meta_keys'] = (*pack['meta_keys'], 'flip', 'flip_direction')
    flips = [{'type': 'RandomFlip', 'prob': prob} for prob in (1.0, 0.0)]
    return [*steps, {'type': 'TestTimeAug', 'transforms': [flips, [pack]]}]


def keep_predictions(cfg: Config, out: str) -> None:
    """Write the predictions as each toolbox does: a folder of masks, or a pickle."""
    metrics = cfg.test_evaluator if isinstance(cfg.test_evaluator, list) else [cfg.test_evaluator]
    if cfg.default_scope == 'mmseg':
        metrics[0].update(output_dir=out, keep_results=True)
        return
    if not out.endswith(('.pkl', '.pickle')):
        raise UserError(f'--out {out} must be a .pkl file.')
    kind = 'DumpDetResults' if cfg.default_scope == 'mmdet' else 'DumpResults'
    cfg.test_evaluator = [*metrics, {'type': kind, 'out_file_path': out}]
