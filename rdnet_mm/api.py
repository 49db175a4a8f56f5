"""`rdnet_mm.load` and `rdnet_mm.train`. They import torch and the toolboxes only when called."""

from __future__ import annotations

import os
import signal
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from rdnet_mm.errors import UserError

if TYPE_CHECKING:
    from rdnet_mm.engine.predictor import Predictor
    from rdnet_mm.engine.training.run import Trained

StrPath = str | os.PathLike[str]


def load(
    model: StrPath,
    *,
    config: StrPath | None = None,
    cfg_options: str | Sequence[str] = (),
    scale: Literal['fit', 'native'] | float | None = None,
    batch_size: int | None = None,
    top: int = 5,
    probabilities: bool = False,
) -> Predictor:
    """Open a trained model. Call the result with images, and iterate over their predictions.

    Args:
        model: A checkpoint, a work folder, a .safetensors or .onnx file, a URL or an hf:// name.
        config: The model's config, if the file holds none or the model needs your own code.
        cfg_options: Settings to override, such as 'model.test_cfg.rcnn.score_thr=0.5'.
        scale: 'fit' resizes each image to the training size. 'native' tiles it at the scale of the
            training images, and a number tiles it at that many times its own size.
        batch_size: The largest batch of images of the same shape.
        top: How many classes a classifier gives.
        probabilities: Have a segmentor give each pixel's probability of each class.

    Raises:
        UserError: For a mistake that you can fix. It is a `ValueError`.
    """
    from rdnet_mm.cli.models import Model

    _check_counts(batch_size=batch_size, top=top)
    named = Model(os.fspath(model), _text(config), _listed(cfg_options))
    return named.predictor(batch_size, top, scale, probabilities)


def train(
    config: StrPath,
    *,
    work_dir: StrPath | None = None,
    data_root: StrPath | None = None,
    cfg_options: str | Sequence[str] = (),
    pretrained: StrPath | None = None,
    from_checkpoint: StrPath | None = None,
    resume: bool | StrPath = False,
    seed: int | None = None,
    batch_size: int | Literal['auto'] | None = None,
    total_batch: int | None = None,
    max_iters: int | None = None,
    auto_scale_lr: bool = False,
    no_validate: bool = False,
    no_pin_memory: bool = False,
    no_persistent_workers: bool = False,
    compile: bool = False,
    amp: bool = False,
    no_amp: bool = False,
    overwrite: bool = False,
    launcher: Literal['none', 'pytorch', 'slurm', 'mpi'] | None = None,
) -> Trained:
    """Train a config, as `rdnet-mm train` does with the flags of the same names.

    Args:
        from_checkpoint: `--from`.
        resume: True for the latest checkpoint in the work folder, or a checkpoint.

    Returns:
        The path of the last `checkpoint`, and the `metrics` of the last validation.

    Raises:
        UserError: For a mistake that you can fix. It is a `ValueError`.
        KeyboardInterrupt: After Ctrl-C, once the run has been saved.
    """
    from rdnet_mm.cli.common import load_config

    if amp and no_amp:
        raise UserError('Give either `amp` or `no_amp`.')
    size = None if batch_size == 'auto' else batch_size
    _check_counts(batch_size=size, total_batch=total_batch, max_iters=max_iters)
    name, options = os.fspath(config), _listed(cfg_options)
    cfg = load_config(name, options, _text(data_root))
    from rdnet_mm.compat.run_state import own_run_state
    from rdnet_mm.engine.training import run, signals

    run.place_run(cfg, name, options, _text(work_dir), launcher)
    flags = run.TrainFlags(
        cfg_options=options,
        pretrained=_text(pretrained),
        from_checkpoint=_text(from_checkpoint),
        resume='auto' if resume is True else _text(resume or None),
        seed=seed,
        batch_size=batch_size,
        total_batch=total_batch,
        max_iters=max_iters,
        auto_scale_lr=auto_scale_lr,
        no_validate=no_validate,
        no_pin_memory=no_pin_memory,
        no_persistent_workers=no_persistent_workers,
        compile=compile,
        amp=amp,
        no_amp=no_amp,
        overwrite=overwrite,
    )
    try:
        with own_run_state():
            return run.train(cfg, flags)
    except signals.Stopped as stop:
        if stop.number == signal.SIGINT:  # it ends a notebook's cell, and not the process
            raise KeyboardInterrupt from None
        raise


def _text(path: StrPath | None) -> str | None:
    return None if path is None else os.fspath(path)


def _listed(options: str | Sequence[str]) -> Sequence[str]:
    if isinstance(options, str):
        return [options]
    if not isinstance(options, Sequence) or not all(isinstance(item, str) for item in options):
        raise UserError(f"cfg_options={options!r} must be a list of 'KEY=VALUE' strings.")
    return options


def _check_counts(**counts: object) -> None:
    for name, count in counts.items():
        if count is not None and not (isinstance(count, int) and count > 0):
            raise UserError(f'{name}={count!r} is not a positive integer.')
