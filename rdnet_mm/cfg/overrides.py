"""Apply the command-line options that mean the same for every task to a config."""

import re
from collections.abc import Sequence
from pathlib import Path

from mmengine.config import Config

from rdnet_mm.cfg.walk import SPLITS, coco_datasets, nodes, split_datasets, type_name
from rdnet_mm.errors import UserError


def set_data_root(cfg: Config, root: str) -> None:
    """Point every data set at `root`, and the evaluators' annotation files with them."""
    root = str(Path(root).expanduser())
    for split in SPLITS:
        for dataset in split_datasets(cfg, split):
            old, file = Path(dataset.get('data_root') or ''), dataset.get('ann_file')
            dataset['data_root'] = root
            for metric in nodes(cfg.get(f'{split}_evaluator')):
                if file and Path(metric.get('ann_file') or '') == old / file:
                    metric['ann_file'] = str(Path(root, file))
    if 'data_root' in cfg:
        cfg.data_root = root


def set_pretrained(cfg: Config, source: str) -> None:
    """Initialise the backbone from `source`, or randomly if that is 'none'."""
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
    """Set the batch size per device, or the total batch, which also scales the learning rate."""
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
