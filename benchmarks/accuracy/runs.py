"""Write a config with `rdnet-mm new`, train it with our runner, and keep what was measured."""

import json
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from copy import deepcopy
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner

from rdnet_mm.cfg.read import read_config
from rdnet_mm.cli import main
from rdnet_mm.engine.training.run import TrainFlags, apply_flags, build_runner

#: The CPU seconds of training so far, and the score at that moment.
Curve = list[tuple[float, float]]


def cached(file: Path, run: Callable[[], Curve]) -> Curve:
    """The curve in `file`, after `run` has been run to write it if it is not there."""
    if not file.exists():
        file.write_text(json.dumps(run()))
    return json.loads(file.read_text())


def new_config(data: Path, out: Path, backbone: str, *flags: object) -> Config:
    with redirect_stdout(StringIO()):
        main([*map(str, ['new', data, '--backbone', f'timm/{backbone}', '--out', out, *flags])])
    return read_config(str(out))


def train(cfg: Config, seed: int, marks: list[int], score: Callable[[Runner], float]) -> Curve:
    """Train in bfloat16, with no data workers, and score the model at each step in `marks`."""
    cfg = deepcopy(cfg)
    cfg.merge_from_dict(
        {f'{split}_dataloader.num_workers': 0 for split in ('train', 'val')}
        | {f'{split}_dataloader.persistent_workers': False for split in ('train', 'val')}
        | {'train_cfg.val_begin': marks[-1] + 1, 'optim_wrapper.dtype': 'bfloat16'}
        | {'default_hooks.checkpoint': None, 'log_level': 'WARNING', 'launcher': 'none'}
    )
    cfg.visualizer.name = f'run_{time.time_ns()}'  # or mmengine would reuse the last one
    with TemporaryDirectory() as cfg.work_dir:
        apply_flags(cfg, TrainFlags(seed=seed, no_persistent_workers=True))
        runner, clock = build_runner(cfg, ('train', 'val')), _Clock(marks, score)
        runner.register_hook(clock, 'LOWEST')
        runner.train()
    return clock.curve


class _Clock(Hook):
    """Counts all CPU time from the first step on, except that of scoring."""

    def __init__(self, marks: list[int], score: Callable[[Runner], float]) -> None:
        self.marks, self.score, self.seconds = marks, score, 0.0
        self.curve: Curve = []

    def before_train(self, runner: Runner) -> None:
        self.start = time.process_time()

    def after_train_iter(self, runner: Runner, **_: Any) -> None:
        if runner.iter + 1 in self.marks:
            self.seconds += time.process_time() - self.start
            self.curve.append((self.seconds, float(self.score(runner))))
            self.start = time.process_time()
