"""Every command keeps the rule for outputs. tests/test_outputs.py has the rule's own cases."""

import re
import shutil
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from pathlib import Path

import pytest

from rdnet_mm.cli import COMMANDS, common, demo
from rdnet_mm.data import shapes
from rdnet_mm.tasks import task_named
from tests.helpers import cli, cli_error

MODEL = 'my.py w.pth'
LOGS = re.compile(r'/(\d{8}_\d{6}/|\.lock$)')  # a runner opens these, under new names
QUICK = '--max-iters 1 --no-validate'


@dataclass
class Case:
    line: str
    result: str
    inputs: tuple[str, ...] = ('my.py', 'base.py', 'w.pth', 'data/val/disc/labelled.png')


WRITING = [
    Case(f'train my.py --work-dir out {QUICK} --cfg-options load_from=w.pth', 'out/curves.png'),
    Case(f'test {MODEL} --out out/a.pkl', 'out/a.pkl'),
    Case('demo --task cls --out out', 'out/predictions.png', ()),
    Case('swap stock.py --out out/a.py', 'out/a.py', ('stock.py',)),
    Case('new data --out out/a.py', 'out/a.samples.png', ('data/val/disc/labelled.png',)),
    Case(
        f'predict {MODEL} photo.png --out out',
        'out/overlays/photo.jpg',
        ('photo.png', *Case.inputs),
    ),
    Case(f'export {MODEL} --out out/a.safetensors', 'out/a.safetensors'),
    Case(f'analyze resolution {MODEL} --sizes 32 --out out', 'out/resolution.json'),
    Case(
        'compare my.py --backbones keep --seeds 1 --max-iters 1 --out out',
        'out/comparison.png',
        ('my.py', 'base.py', 'data/val/disc/labelled.png'),
    ),
]
READING = ['list', 'check my.py', 'profile my.py --repeats 1']


def name(case):
    return getattr(case, 'line', case).split()[0]


def contents():
    return {path: path.read_bytes() for path in Path().rglob('*') if path.is_file()}


@pytest.fixture
def project(demos, trained, monkeypatch):
    cls = demos['cls']
    shutil.copytree(cls.root, 'data')
    shutil.copy(trained('cls'), 'w.pth')
    next(Path('data/val/disc').iterdir()).rename('data/val/disc/labelled.png')
    shutil.copy('data/val/disc/labelled.png', 'photo.png')
    Path('stock.py').write_text("_base_ = 'mmpretrain::resnet/resnet18_8xb32_in1k.py'")
    Path('base.py').write_text(f'_base_ = {str(cls.config)!r}')
    Path('my.py').write_text(
        "_base_ = 'base.py'\n"
        "train_dataloader = val_dataloader = test_dataloader = dict(dataset=dict(data_root='data'))"
    )
    # A demo of one step, on a few images.
    monkeypatch.setattr(shapes, 'write_dataset', partial(shapes.write_dataset, train=12, val=9))
    monkeypatch.setattr(demo, 'load_config', partial(common.load_config, options=['max_steps=1']))
    monkeypatch.setattr('rdnet_mm.tasks.cls.task.TASK', replace(task_named('cls'), demo_goals={}))


def test_every_command_is_covered():
    # `doctor` takes minutes, and has no path among its arguments.
    assert set(map(name, WRITING + READING)) == set(COMMANDS) - {'doctor'}


@pytest.mark.parametrize('case', WRITING, ids=name)
def test_a_command_replaces_only_its_own_unedited_results(project, case):
    arguments, result = case.line.split(), Path(case.result)

    def refusal(*flags):
        before = contents()
        message = cli_error(*arguments, *flags)
        changed = {path for path, _ in contents().items() ^ before.items()}
        assert case.result in message
        assert [path for path in changed if not LOGS.search(path.as_posix())] == []
        return message

    result.parent.mkdir(parents=True)
    for given, link in zip(case.inputs, cycle([result.symlink_to, result.hardlink_to])):
        link(Path(given).absolute())
        assert 'is an input' in refusal('--overwrite')
        result.unlink()

    result.write_bytes(b'mine')
    assert 'no record' in refusal()
    cli(*arguments, '--overwrite')
    assert result.read_bytes() != b'mine'

    written = result.stat().st_mtime_ns
    cli(*arguments)
    assert result.stat().st_mtime_ns > written

    result.write_bytes(result.read_bytes() + b'\n')
    assert 'edited' in refusal()


@pytest.mark.parametrize('line', READING, ids=name)
def test_the_other_commands_write_nothing(project, line):
    before = contents()
    cli(*line.split())
    assert contents() == before


def test_predict_does_not_replace_the_results_that_it_is_asked_to_read(project):
    cli('predict', *MODEL.split(), 'photo.png', '--out', 'out')
    for inputs in ['out'], ['photo.png', 'out/overlays/*.jpg']:
        assert 'is an input' in cli_error('predict', *MODEL.split(), *inputs, '--out', 'out')


@pytest.mark.parametrize(
    'line',
    [
        f'test {MODEL}',
        f'predict {MODEL} photo.png --out out',
        f'export {MODEL} --out a.safetensors',
        f'train my.py {QUICK} --pretrained w.pth',
        f'train my.py {QUICK} --cfg-options load_from=w.pth',
    ],
)
def test_a_checkpoint_with_an_altered_bit_is_refused(project, line):
    data = bytearray(Path('w.pth').read_bytes())
    data[len(data) // 2] ^= 1
    Path('w.pth').write_bytes(data)
    assert 'w.pth is damaged' in cli_error(*line.split())
