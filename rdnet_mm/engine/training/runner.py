"""mmengine's Runner, with the same total batch on any hardware, and safe saving and resuming."""

import logging
import re
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.device import get_device
from mmengine.dist import is_distributed, master_only
from mmengine.model import convert_sync_batchnorm
from mmengine.registry import OPTIMIZERS, RUNNERS
from mmengine.runner import Runner
from torch import nn

from rdnet_mm.cfg.text import QuickConfig
from rdnet_mm.cfg.walk import drop_pretrained, plain, type_name
from rdnet_mm.compat import cpu_ranks
from rdnet_mm.engine.build import build_model
from rdnet_mm.engine.check import check_data, try_validation
from rdnet_mm.engine.checkpoints.contents import build_checkpoint
from rdnet_mm.engine.checkpoints.load import load_into_runner, read
from rdnet_mm.engine.checkpoints.pretrained import strict_pretrained
from rdnet_mm.engine.checkpoints.resume import Resume
from rdnet_mm.engine.checkpoints.save import checkpoint_hook, write_checkpoint
from rdnet_mm.engine.checkpoints.start import Start
from rdnet_mm.engine.checkpoints.work_dir import exclusive
from rdnet_mm.engine.error_messages import building, explained, use_safe_loading
from rdnet_mm.engine.evaluation.log_processor import forget_missing_scores
from rdnet_mm.engine.evaluation.result_files import names_as_text
from rdnet_mm.engine.optim.wrapper import AutoAmpOptimWrapper, portable
from rdnet_mm.engine.safe_types import upgrade
from rdnet_mm.engine.training import auto_batch, compiling
from rdnet_mm.engine.training.batching import BatchPlan, loader_of_steps
from rdnet_mm.engine.training.fine_tuning import without_stale_classes
from rdnet_mm.engine.training.hooks import CurvesHook, LoaderWaitHook, ProgressHook
from rdnet_mm.engine.training.loader import workers_for_cores
from rdnet_mm.engine.training.loops import step_loop_type
from rdnet_mm.engine.training.run_files import claim_files
from rdnet_mm.engine.training.schedule import fit_schedule
from rdnet_mm.errors import UserError
from rdnet_mm.models.wrapped import unwrapped
from rdnet_mm.tasks import all_tasks, find_task

# Hundreds of lines that would push what matters off the screen. The log file keeps them.
_FILE_ONLY = (
    '\n-----',
    'Config:',
    'Hooks will be executed',
    '"FileClient" will be deprecated',
    '"HardDiskBackend" is the alias',
    'The prefix is not set',
    'Exp name:',
)


def _cut_long_settings(record: logging.LogRecord) -> bool:
    """Shorten the lines of the logged config. The record of a drawn split can take megabytes."""
    if isinstance(record.msg, str) and record.msg.startswith('Config:\n'):
        record.msg = re.sub(r'(?m)^(.{240}).+', r'\1…', record.msg)
    return True


@RUNNERS.register_module()
class RecipeRunner(Runner):
    """Runs any mm config, and reads these top-level keys.

    total_batch: Images per optimizer step. `train_dataloader.batch_size` is then the most that
        one device takes at once. `auto_scale_lr`, when enabled, turns this off.
    auto_loader: Which of `train_dataloader`'s `batch_size` and `num_workers` to choose
        automatically on a GPU, each with its default value. Any other value is kept.
    compile_blocks: Apply `torch.compile` to each block instead of to the whole step, with the
        arguments in `compile`.
    max_steps: Optimizer steps to run, with the schedule fitted to them.
    pretrained_may_differ: Patterns of keys in which a `Pretrained` file need not fit its part.
    reset_other_classes: Reset the class layers of `load_from` if its classes have other names,
        and not only if there is another number of them. `--from` sets it.

    `resume='auto'` continues from the newest checkpoint, and uses `load_from` only if none exists.
    """

    #: Whether training may replace files in the work folder that it did not write.
    overwrite = False
    #: Set from the call of `train` until the weights are in place.
    _start: Start | None = None

    @classmethod
    def from_cfg(cls, cfg: Config) -> 'RecipeRunner':
        cfg = QuickConfig.copy_of(cfg)
        upgrade(cfg)
        return super().from_cfg(cfg)

    def train(self) -> nn.Module:
        with (
            explained(training=True),
            compiling.explained_failures(),
            names_as_text(),
            exclusive(Path(self.work_dir), self.logger) if self.rank == 0 else nullcontext(),
        ):
            self._start = Start.decide(self)
            claim_files(self, self.overwrite)
            return super().train()

    def test(self) -> dict[str, Any]:
        with explained(training=False):
            return super().test()

    def dump_config(self) -> None:
        """Do nothing. Only `train` writes the config, and only after it has locked the folder."""

    def setup_env(self, env_cfg: Mapping[str, Any]) -> None:
        if self.distributed and get_device() == 'cpu' and not is_distributed():
            cpu_ranks.start_ranks(self.launcher, env_cfg.get('dist_cfg', {}).get('timeout', 1800))
        super().setup_env(env_cfg)

    def build_logger(self, *args: Any, **options: Any) -> logging.Logger:
        logger = super().build_logger(*args, **options)
        logger.addFilter(_cut_long_settings)
        for handler in logger.handlers:
            if not isinstance(handler, logging.FileHandler):
                handler.addFilter(lambda record: not record.getMessage().startswith(_FILE_ONLY))
        own = logging.getLogger('rdnet_mm')  # for the parts that do not import mmengine
        own.handlers, own.propagate = list(logger.handlers), False
        return logger

    def build_model(self, model: Any) -> nn.Module:
        return build_model(model) if isinstance(model, Mapping) else model

    def wrap_model(self, wrapper_cfg: Mapping[str, Any] | None, model: nn.Module) -> nn.Module:
        if not self.distributed or get_device() != 'cpu':
            return super().wrap_model(wrapper_cfg, model)
        if self.cfg.get('sync_bn'):
            model = convert_sync_batchnorm(model)
        unused = self.cfg.get('find_unused_parameters', False)
        defaults = {'broadcast_buffers': False, 'find_unused_parameters': unused}
        options = dict(wrapper_cfg or defaults)
        if options.pop('type', 'MMDistributedDataParallel') != 'MMDistributedDataParallel':
            raise UserError('This `model_wrapper_cfg` needs GPUs. Remove it to run on CPU ranks.')
        return cpu_ranks.wrap(model, **options)

    def _maybe_compile(self, target: str) -> None:
        if self.cfg.get('compile_blocks'):
            compiling.compile_model(self.model, self.cfg)
        else:
            super()._maybe_compile(target)

    def build_log_processor(self, log_processor: Any) -> Any:
        if isinstance(log_processor, Mapping) and type_name(log_processor) in ('', 'LogProcessor'):
            log_processor = {**log_processor, 'type': 'ScoreLogProcessor'}
        return super().build_log_processor(log_processor)

    def register_default_hooks(self, hooks: Mapping[str, Any] | None = None) -> None:
        ours: dict[str, Any]
        ours = {'progress': ProgressHook(), 'curves': CurvesHook(), 'loader_wait': LoaderWaitHook()}
        ours |= task.hooks if (task := find_task(self.cfg)) else {}
        given = {'checkpoint': {'type': 'CheckpointHook', 'interval': 1}, **ours, **(hooks or {})}
        saver = given['checkpoint']
        if isinstance(saver, Mapping) and type_name(saver) == 'CheckpointHook':
            given['checkpoint'] = {**saver, 'type': 'SafeCheckpointHook'}
        super().register_default_hooks({k: v for k, v in given.items() if v or k not in ours})

    def register_hook(self, hook: Any, priority: Any = None) -> None:
        if isinstance(hook, Mapping) and type_name(hook) == 'PreciseBNHook':
            import_module('rdnet_mm.engine.training.precise_bn')  # it needs mmpretrain
            hook = {**hook, 'type': 'mmengine.MicroBatchPreciseBNHook'}
        with building('hook'):
            super().register_hook(hook, priority)

    @staticmethod
    def build_dataloader(dataloader: Any, *args: Any, **options: Any) -> Any:
        with building('data loader'):
            built = Runner.build_dataloader(dataloader, *args, **options)
        use_safe_loading(built.dataset)
        return built

    def build_train_loop(self, loop: Any) -> Any:
        if not isinstance(loop, Mapping):
            return loop
        plan, max_steps = self._batch_plan(), self.cfg.get('max_steps')
        kind = step_loop_type(loop)
        if kind is None:
            if plan or max_steps:
                raise UserError(
                    f'{loop["type"]} cannot keep a total batch or a step limit. '
                    'Drop those options and set `total_batch = None`, or use a stock loop.'
                )
            return super().build_train_loop(loop)
        loader = self._train_dataloader
        if self._is_automatic('num_workers'):
            loader = {'pin_memory': True, **loader, 'num_workers': workers_for_cores()}
            self.logger.info(f'Each GPU has {loader["num_workers"]} data worker(s).')
        self._train_dataloader: Any = loader_of_steps(loader, plan) if plan else loader
        if preprocessor := getattr(unwrapped(self.model), 'data_preprocessor', None):
            preprocessor._non_blocking = True  # or each copy to the device would wait for it
        options = {key: value for key, value in loop.items() if key != 'by_epoch'}
        options.update(type=kind, plan=plan, max_steps=max_steps)
        return super().build_train_loop(options)

    def _batch_plan(self) -> BatchPlan | None:
        total = self.cfg.get('total_batch')
        if not total or (self.auto_scale_lr or {}).get('enable'):
            return None
        if self.optim_wrapper.get('accumulative_counts', 1) != 1:
            raise UserError(
                f'total_batch={total} already accumulates gradients. Remove '
                '`optim_wrapper.accumulative_counts`, or set `total_batch = None`.'
            )
        return BatchPlan(total, self._train_dataloader['batch_size'], self.world_size, self.rank)

    def build_optim_wrapper(self, optim_wrapper: Any) -> Any:
        if not isinstance(optim_wrapper, Mapping) or 'optimizer' not in optim_wrapper:
            return super().build_optim_wrapper(optim_wrapper)
        # `torch.compile` cannot trace an optimizer whose settings are ConfigDicts.
        settings = plain(portable(optim_wrapper))
        kind = settings['optimizer'].get('type')
        if isinstance(kind, str) and OPTIMIZERS.get(kind) is None:
            raise UserError(f'There is no optimizer called {kind!r}.')
        with building('optimizer'):
            built = super().build_optim_wrapper(settings)
        if isinstance(built, AutoAmpOptimWrapper):
            self.logger.info(f'Training in {built.dtype} on {built.device_type}')
        elif getattr(self.train_loop, 'plan', None):
            raise UserError(
                f'{type(built).__name__} cannot keep a total batch. Set `total_batch = None`.'
            )
        return built

    def build_param_scheduler(self, scheduler: Any) -> Any:
        listed = [scheduler] if isinstance(scheduler, Mapping) else scheduler
        if self.cfg.get('max_steps') and all(isinstance(item, Mapping) for item in listed):
            loop = self.train_loop
            scheduler = fit_schedule(listed, loop.full_steps, loop.max_iters, len(loop.dataloader))
        with building('schedule'):
            return super().build_param_scheduler(scheduler)

    def build_test_loop(self, loop: Any) -> Any:
        built = super().build_test_loop(loop)
        if built is not loop:
            check_data(self.cfg, {'test': built.dataloader.dataset})
        return built

    def _init_model_weights(self) -> None:
        loops = {'train': self.train_loop, 'val': self.val_loop}
        datasets = {split: loop.dataloader.dataset for split, loop in loops.items() if loop}
        check_data(self.cfg, datasets)
        for task in all_tasks():  # each acts only on its own models, whatever the config's scope
            task.prepare_model(self.model, datasets['train'])
        if self._start and (self._start.weights or self._start.resume):
            for module in self.model.modules():
                drop_pretrained(vars(module))
        if not self._has_loaded:  # a script may call `load_checkpoint` before `train`
            may_differ = self.cfg.get('pretrained_may_differ', ())
            with strict_pretrained(unwrapped(self.model), may_differ):
                super()._init_model_weights()

    def load_or_resume(self) -> None:
        if not (start := self._start):  # `val` or `test`
            return super().load_or_resume()
        if start.resume:
            start.resume.restore(self)
        else:
            super().load_or_resume()
        self._choose_micro_batch(start.resume)
        saver = checkpoint_hook(self)
        if self.val_loop is not None:
            from_hooks = {name for hook in self.hooks for name in getattr(hook, 'added_scores', ())}
            best_by = getattr(saver, 'key_indicators', None) or ()
            try_validation(self, [name for name in best_by if name not in from_hooks])
        start.clear_folder(self)
        self._start = None  # frees the resumed checkpoint's memory

    def _choose_micro_batch(self, resume: Resume | None) -> None:
        loop = self.train_loop
        if not (plan := getattr(loop, 'plan', None)):
            return
        if self._is_automatic('batch_size'):
            kept = resume and resume.micro_batch_size(plan.total, plan.ranks)
            loop.plan = replace(plan, limit=kept or auto_batch.largest_batch(self))
            reason = 'as before the resume' if kept else 'as many as fit, up to its share'
            self.logger.info(f'Each GPU takes {loop.plan.largest} image(s) at once: {reason}.')
        self.logger.info(str(loop.plan))

    def _is_automatic(self, setting: str) -> bool:
        return get_device() == 'cuda' and auto_batch.is_automatic(self.cfg, setting)

    def load_checkpoint(self, filename: str, *_: Any, **__: Any) -> dict[str, Any]:
        checkpoint = read(str(filename))
        fine_tuning = self._start is not None and not self._start.resume
        if fine_tuning and self.cfg.get('reset_other_classes'):
            checkpoint = without_stale_classes(self, checkpoint)
        load_into_runner(self, checkpoint, str(filename), fine_tuning)
        return checkpoint

    @master_only
    def save_checkpoint(
        self,
        out_dir: str,
        filename: str,
        file_client_args: dict[str, Any] | None = None,
        save_optimizer: bool = True,
        save_param_scheduler: bool = True,
        meta: dict[str, Any] | None = None,
        by_epoch: bool = True,
        backend_args: dict[str, Any] | None = None,
    ) -> None:
        # Hooks save at the end of an epoch or an iteration, before the loop has counted it.
        epoch, step = (self.epoch + 1, self.iter) if by_epoch else (self.epoch, self.iter + 1)
        meta = {'epoch': epoch, 'iter': step, **(meta or {})}
        checkpoint = build_checkpoint(self, meta, save_optimizer, save_param_scheduler)
        write_checkpoint(checkpoint, out_dir, filename, file_client_args, backend_args)

    def call_hook(self, fn_name: str, **arguments: Any) -> None:
        if fn_name == 'after_val_epoch':
            forget_missing_scores(self.message_hub, arguments.get('metrics') or {})
        super().call_hook(fn_name, **arguments)
