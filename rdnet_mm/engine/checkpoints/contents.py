"""What a checkpoint holds: mmengine's entries, and the ones that an exact resume needs."""

import time
from typing import Any

import mmengine
from mmengine.hooks import EarlyStoppingHook
from mmengine.runner import Runner, weights_to_cpu
from mmengine.utils import apply_to, get_git_hash

from rdnet_mm import __version__
from rdnet_mm.cfg.walk import nodes, plain
from rdnet_mm.engine.checkpoints.load import FORMAT
from rdnet_mm.errors import UserError, some
from rdnet_mm.models.wrapped import unwrapped
from rdnet_mm.tasks import find_task
from rdnet_mm.tasks.image_shapes import median_shape


def build_checkpoint(
    runner: Runner, meta: dict[str, Any], with_optimizer: bool, with_schedulers: bool
) -> dict[str, Any]:
    """The dict to save, which stock mmengine and `torch.load(weights_only=True)` can both read.

    Args:
        meta: The `epoch` and `iter` that the run has finished, and anything else to record.
    """
    meta = {
        **meta,
        'cfg': runner.cfg.pretty_text,
        'seed': runner.seed,
        'experiment_name': runner.experiment_name,
        'time': time.strftime('%Y%m%d_%H%M%S'),
        'mmengine_version': mmengine.__version__ + get_git_hash(),
    }
    if hasattr(dataset := runner.train_dataloader.dataset, 'metainfo'):
        meta['dataset_meta'] = dataset.metainfo
    if (task := find_task(runner.cfg)) and task.dense:
        meta['training_shape'] = median_shape([dataset])
    checkpoint = {'meta': meta, 'state_dict': weights_to_cpu(unwrapped(runner.model).state_dict())}
    checkpoint['message_hub'] = _on_cpu(runner.message_hub.state_dict())
    if with_optimizer:
        checkpoint['optimizer'] = _on_cpu(runner.optim_wrapper.state_dict())
    if with_schedulers and runner.param_schedulers is not None:  # a list, or a dict of lists
        checkpoint['param_schedulers'] = apply_to(
            runner.param_schedulers, lambda x: hasattr(x, 'state_dict'), lambda x: x.state_dict()
        )
    runner.call_hook('before_save_checkpoint', checkpoint=checkpoint)

    _check_finite(checkpoint['state_dict'])
    run = describe_run(runner)
    checkpoint['meta'].update(format_version=FORMAT, rdnet_mm_version=__version__, run=run)
    for scheduler in nodes(checkpoint.get('param_schedulers')):
        for key in [key for key, value in scheduler.items() if callable(value)]:
            del scheduler[key]  # a resume builds it again from the config
    hub = checkpoint['message_hub']
    hub['runtime_info']['hook_state'] = _hook_state(runner)
    # The scalars' history only smooths the next lines of the log, and the log file keeps it.
    hub['log_scalars'] = {}
    hub['resumed_keys'] = dict.fromkeys(hub['runtime_info'], True)
    return {key: item if key == 'state_dict' else plain(item) for key, item in checkpoint.items()}


def _on_cpu(state: dict[str, Any]) -> dict[str, Any]:
    return apply_to(state, lambda x: hasattr(x, 'cpu'), lambda x: x.cpu())


def _check_finite(state: dict[str, Any]) -> None:
    # A sum is the quicker test, but it can overflow although every element is finite.
    suspects = (key for key, tensor in state.items() if not tensor.sum().isfinite())
    if broken := [key for key in suspects if not state[key].isfinite().all()]:
        raise UserError(
            f'The model is no longer finite ({some(broken)}), so it was not saved. Resume from '
            'the last checkpoint with a lower `optim_wrapper.optimizer.lr`.'
        )


def describe_run(runner: Runner) -> dict[str, Any]:
    """The settings that a resume compares."""
    loop, wrapper = runner.train_loop, runner.cfg.get('optim_wrapper') or {}
    batch = getattr(loop.dataloader.batch_sampler, 'batch_size', 1) * runner.world_size
    total = plan.total if (plan := getattr(loop, 'plan', None)) else batch
    return {
        **{key: settings_text(wrapper.get(key)) for key in ('optimizer', 'paramwise_cfg')},
        'param_scheduler': settings_text(runner.cfg.get('param_scheduler')),
        'steps': loop.max_iters,
        'epoch_steps': len(loop.dataloader) if hasattr(loop, 'run_epoch') else None,
        'lr_scale': total if (runner.auto_scale_lr or {}).get('enable') else None,
        'optimizer_type': type(getattr(runner.optim_wrapper, 'optimizer', None)).__name__,
        'total_batch': total,
        'passes': plan.micro_batches if plan else 1,  # the stored name for micro-batches
        'devices': runner.world_size,
        'images': len(loop.dataloader.dataset),
    }


def _hook_state(runner: Runner) -> dict[str, Any]:
    """The state of `EarlyStoppingHook`, which does not save its own as other stock hooks do.

    If a hook ended the run, `stopped_by` holds the hooks' settings at the time.
    """
    stopped = getattr(runner.train_loop, 'stop_training', False)
    return {
        'early_stopping': {
            hook.monitor: dict(wait_count=float(hook.wait_count), best_score=float(hook.best_score))
            for hook in runner.hooks
            if isinstance(hook, EarlyStoppingHook)
        },
        'stopped_by': settings_text(runner.cfg.get('custom_hooks')) if stopped else None,
    }


def settings_text(settings: Any) -> str:
    """Part of a config, in the form in which checkpoints store it and a resume compares it."""
    return repr(plain(settings))
