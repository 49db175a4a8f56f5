"""Train a config: all that `rdnet-mm train` does once it has read its arguments."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from mmengine.config import Config
from mmengine.device import get_device
from mmengine.registry import RUNNERS
from mmengine.runner import Runner

from rdnet_mm.cfg import overrides
from rdnet_mm.compat.rank_exit import leave_ranks
from rdnet_mm.engine.check import check_files
from rdnet_mm.engine.optim import wrapper
from rdnet_mm.engine.options import set_loader_defaults
from rdnet_mm.engine.training.hooks import last_scores
from rdnet_mm.engine.training.signals import Stopped
from rdnet_mm.errors import UserError
from rdnet_mm.weights.sources import fetch


@dataclass(frozen=True, kw_only=True)
class TrainFlags:
    """The flags of `train`, under their own names. `--from` is `from_checkpoint`."""

    #: Already applied to the config. A loader setting that they state is not chosen automatically.
    cfg_options: Sequence[str] = ()
    pretrained: str | None = None
    from_checkpoint: str | None = None
    #: A checkpoint, or 'auto' for the latest in the work folder.
    resume: str | None = None
    seed: int | None = None
    batch_size: int | Literal['auto'] | None = None
    total_batch: int | None = None
    max_iters: int | None = None
    auto_scale_lr: bool = False
    no_validate: bool = False
    no_pin_memory: bool = False
    no_persistent_workers: bool = False
    compile: bool = False
    amp: bool = False
    no_amp: bool = False
    overwrite: bool = False


@dataclass(frozen=True)
class Trained:
    """A finished run: its last checkpoint, if it saves any, and its last validation's scores."""

    checkpoint: str | None
    metrics: dict[str, float]


def place_run(
    cfg: Config, name: str, options: Sequence[str], work_dir: str | None, launcher: str | None
) -> None:
    """Give the config called `name` its work folder and its launcher, for `train` or `test`."""
    cfg.launcher = launcher or ('pytorch' if 'TORCHELASTIC_RUN_ID' in os.environ else 'none')
    default_dir = f'work_dirs/{Path(name).name}'.removesuffix('.py')
    cfg.work_dir = work_dir or cfg.get('work_dir') or default_dir
    overrides.check_evaluators(cfg, options)


def build_runner(cfg: Config, splits: Sequence[str]) -> Runner:
    """Check that the files for `splits` are there, then build the config's runner."""
    if not cfg.get(f'{splits[0]}_dataloader'):
        raise UserError(f'The config has no `{splits[0]}_dataloader`.')
    check_files(cfg, splits)
    cfg.setdefault('runner_type', 'RecipeRunner')
    return RUNNERS.build(cfg)


def train(cfg: Config, flags: TrainFlags) -> Trained:
    """Apply `flags` to a config that `place_run` has placed, and train it.

    Raises:
        Stopped: If a signal ended the run, after it was saved.
    """
    apply_flags(cfg, flags)
    try:
        outcome: Trained | int = _run(cfg, flags.overwrite)
    except Stopped as stop:
        outcome = stop.number  # the exception itself would keep the runner alive
    leave_ranks()
    if isinstance(outcome, int):
        raise Stopped(outcome)
    return outcome


def _run(cfg: Config, overwrite: bool) -> Trained:
    runner = build_runner(cfg, ('train', 'val'))
    runner.overwrite = overwrite
    runner.train()
    last = Path(runner.work_dir, 'last_checkpoint')
    return Trained(last.read_text() if last.is_file() else None, last_scores(runner))


def apply_flags(cfg: Config, flags: TrainFlags) -> None:
    if not cfg.get('train_cfg'):
        raise UserError(f'{cfg.filename} has no `train_cfg`, so it can only be tested.')
    if flags.no_validate:
        cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
    if flags.seed is not None:
        if not 0 <= flags.seed < 2**32:
            raise UserError(f'--seed {flags.seed} must be from 0 to {2**32 - 1}.')
        cfg.randomness = {**(cfg.get('randomness') or {}), 'seed': flags.seed}
    _set_start(cfg, flags)
    if flags.amp or flags.no_amp:
        overrides.set_amp(cfg, flags.amp)
    if flags.amp and get_device() == 'cpu' and wrapper.cpu_has_bfloat16():
        cfg.optim_wrapper.update(type='AutoAmpOptimWrapper', dtype='bfloat16')
    if flags.compile:
        cfg.compile_blocks = True
    if flags.auto_scale_lr:
        if 'base_batch_size' not in (cfg.get('auto_scale_lr') or {}):
            raise UserError('--auto-scale-lr needs `auto_scale_lr.base_batch_size` in the config.')
        cfg.auto_scale_lr.enable = True
    if flags.max_iters:
        cfg.max_steps = flags.max_iters
    _set_batch(cfg, flags)
    set_loader_defaults(cfg, not flags.no_pin_memory, not flags.no_persistent_workers)


def _set_start(cfg: Config, flags: TrainFlags) -> None:
    resume = flags.resume
    if flags.pretrained and flags.from_checkpoint:
        raise UserError('--from loads the backbone too, so it cannot go with --pretrained.')
    if flags.pretrained:
        overrides.set_pretrained(cfg, flags.pretrained)
    if source := flags.from_checkpoint:
        cfg.load_from = str(fetch(source)) if Path(source).expanduser().is_dir() else source
        cfg.reset_other_classes = True
        # mmengine would take a config's `resume = True` to mean the run that `load_from` names.
        resume = resume or ('auto' if cfg.get('resume') else None)
    if resume:
        folder = Path(cfg.work_dir).resolve()
        own = resume == 'auto' or Path(resume).expanduser().resolve() == folder
        if source and own and cfg.get('runner_type', 'RecipeRunner') != 'RecipeRunner':
            raise UserError(f'{cfg.runner_type} cannot take both --from and --resume. Use one.')
        overrides.set_resume(cfg, None if own else resume)


def _set_batch(cfg: Config, flags: TrainFlags) -> None:
    size, loader = flags.batch_size, cfg.train_dataloader
    # What the command line states is never automatic, even if it equals the default.
    stated = {option.partition('=')[0] for option in flags.cfg_options}
    stated |= {'train_dataloader.batch_size'} if size else set()
    automatic = cfg.get('auto_loader') or {}
    automatic = {k: v for k, v in automatic.items() if f'train_dataloader.{k}' not in stated}
    if size == 'auto':
        if (cfg.get('auto_scale_lr') or {}).get('enable'):
            raise UserError(
                '--batch-size auto needs a total batch, which --auto-scale-lr turns off. Use one.'
            )
        size = automatic['batch_size'] = loader.batch_size
    if automatic or 'auto_loader' in cfg:
        cfg.auto_loader = automatic
    overrides.set_batch(cfg, _ranks(cfg.launcher), size, flags.total_batch)


def _ranks(launcher: str) -> int:
    variable = {'pytorch': 'WORLD_SIZE', 'slurm': 'SLURM_NTASKS', 'mpi': 'OMPI_COMM_WORLD_SIZE'}
    if launcher == 'none':
        return 1
    if variable[launcher] not in os.environ:
        raise UserError(f'--launcher {launcher} is for the scripts in tools/, which start ranks.')
    return int(os.environ[variable[launcher]])
