"""Record what one run of a comparison cost, and how it scored."""

import json
import re
import sys
from math import isfinite
from numbers import Real
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from mmengine.device import get_device
from mmengine.hooks import Hook
from mmengine.runner import Runner

from rdnet_mm.analysis.cost import hardware
from rdnet_mm.outputs import write_result

RECORD = 'run.json'


class RunRecordHook(Hook):
    """Writes `run.json` into the work folder when training has finished."""

    priority = 55  # before `LoggerHook` resets the GPU's peak

    def before_train(self, runner: Runner) -> None:
        # The message hub goes into checkpoints, so a resumed run carries on from these.
        fresh = {'seconds': 0.0, 'peak_bytes': 0, 'scored_at': None}
        self.record: dict[str, Any] = runner.message_hub.get_info('run_record') or fresh
        runner.message_hub.update_info('run_record', self.record)
        self.since = perf_counter()

    def after_val(self, runner: Runner) -> None:
        # mmengine's `train/time` would add the time that the metrics took to the next step.
        self.since = perf_counter()

    def _after_iter(self, runner: Runner, mode: str = 'train', **_: Any) -> None:
        if mode == 'train':
            start, self.since = self.since, perf_counter()
            self.record['seconds'] += self.since - start
        self.record['peak_bytes'] = max(self.record['peak_bytes'], _peak_bytes())

    def after_val_epoch(self, runner: Runner, metrics: Any = None) -> None:
        numbers = {name: float(value) for name, value in metrics.items() if isinstance(value, Real)}
        # A NaN has no mean or spread, and JSON cannot hold it.
        scores = {name: value for name, value in numbers.items() if isfinite(value)}
        self.record.update(scores=scores, scored_at=runner.iter)

    def after_train(self, runner: Runner) -> None:
        if self.record['scored_at'] != runner.iter:  # the scores must be of the final weights
            runner.val_loop.run()
        record = {key: self.record[key] for key in ('scores', 'seconds', 'peak_bytes')}
        record.update(seed=runner.seed, steps=runner.iter)
        record.update(hardware=hardware(torch.device(get_device())))
        text = json.dumps(record, indent=1)
        write_result('compare', Path(runner.work_dir, RECORD), lambda path: path.write_text(text))


def _peak_bytes() -> int:
    """The most that this process has held: in tensors on a GPU, or else in all."""
    if get_device() == 'cuda':
        return torch.cuda.max_memory_allocated()
    if sys.platform == 'linux':  # where `getrusage` would start from the parent's peak
        (kib,) = re.findall(r'VmHWM:\s*(\d+)', Path('/proc/self/status').read_text())
        return int(kib) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
