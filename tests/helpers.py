import json
import os
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from mmengine.utils import ManagerMixin

from rdnet_mm.cli import main

ROOT = Path(__file__).parents[1]
MMCV_IS_COMPILED = any(Path(find_spec('mmcv').origin).parent.glob('_ext.*'))
TASKS = ('seg', 'det', 'cls')
TINY = dict(stem_channels=24, growth_rates=(12, 16, 24, 32), depths=(2, 2, 2, 1))


def reset_mmengine(manager=ManagerMixin):
    """mmengine keeps each scope, visualizer and log for the whole process, named by the second."""
    manager._instance_dict.clear()
    for kind in manager.__subclasses__():
        reset_mmengine(kind)


def cli(*args):
    """Run a command in this process."""
    reset_mmengine()
    main([str(arg) for arg in args])


def cli_error(*args):
    """The message of a command that must fail without a traceback."""
    with pytest.raises(SystemExit) as stop:
        cli(*args)
    assert isinstance(stop.value.code, str), stop.value.code
    return stop.value.code


def environment(**changes):
    return {**os.environ, 'PYTHON': sys.executable, **{k: str(v) for k, v in changes.items()}}


def shell(*command, check=True, timeout=300, **env):
    done = subprocess.run(
        list(map(str, command)),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=environment(**env),
        timeout=timeout,
    )
    assert (done.returncode == 0) == check, done.stdout[-4000:]
    return done.stdout


def python(code, **options):
    return shell(sys.executable, '-c', code, **options)


def last_checkpoint(work_dir):
    return Path(Path(work_dir, 'last_checkpoint').read_text())


def log_of(work_dir):
    return ''.join(path.read_text() for path in sorted(Path(work_dir).glob('*/*.log')))


def weights(checkpoint):
    return torch.load(checkpoint, weights_only=True)['state_dict']


@dataclass
class Demo:
    task: str
    root: Path

    @property
    def config(self):
        return ROOT / f'configs/demo/{self.task}.py'

    def args(self, work_dir):
        return '--data-root', self.root, '--work-dir', work_dir

    def train(self, work_dir, *flags):
        cli('train', self.config, *self.args(work_dir), *flags)
        return last_checkpoint(work_dir)

    def train_error(self, *flags):
        return cli_error('train', self.config, *self.args('run'), *flags)

    def test(self, checkpoint, *flags):
        out = ('--out', 'metrics.json', '--out-item', 'metrics')
        cli('test', self.config, checkpoint, *self.args('tested'), *out, *flags)
        return read_metrics('metrics.json')


def read_metrics(path):
    return {k: v for k, v in json.loads(Path(path).read_text()).items() if 'time' not in k}


def randomise(model):
    """Move the parameters that start at 0, 1 or 1e-6, which would hide mistakes."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(torch.rand_like(parameter) * 0.5)
    return model


def assert_same_function(ours, reference, inputs, **tolerance):
    """Compare two functions' outputs, and their gradients with respect to `inputs`."""
    got, expected = ours(), reference()
    torch.testing.assert_close(got, expected, **tolerance)
    direction = torch.randn_like(expected)
    gradients = [torch.autograd.grad(out, inputs, direction) for out in (got, expected)]
    torch.testing.assert_close(*gradients, **tolerance)


def relative_error(got, expected):
    return float((got.double() - expected.double()).norm() / expected.double().norm())


EXACT = dict(rtol=1e-9, atol=1e-10)
