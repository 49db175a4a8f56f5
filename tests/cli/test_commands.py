"""`demo`, `list` and `profile`."""

import re
import sys
from pathlib import Path

import pytest

from rdnet_mm.tasks import TASKS, task_named
from rdnet_mm.weights.zoo import zoo
from tests.helpers import cli, python, shell


def test_help_needs_no_torch():
    code = 'import sys, rdnet_mm.cli as c\ntry: c.main(["train", "--help"])\n'
    assert 'False' in python(code + 'finally: print("torch" in sys.modules)')
    assert 'train' in shell(sys.executable, '-m', 'rdnet_mm', '--help')


def test_list_names_every_config_and_its_weights(capsys):
    cli('list')
    out = capsys.readouterr().out
    assert all(name in out for name in zoo()) and 'hf://naver-ai/rdnet_tiny.nv_in1k' in out


@pytest.mark.slow
@pytest.mark.parametrize('task', TASKS)
def test_the_demo_learns_and_draws(task, capsys):
    cli('demo', '--task', task, '--out', 'out')
    out = capsys.readouterr().out.partition('did not train on')[2]
    for name, goal in task_named(task).demo_goals.items():
        assert float(re.search(f'{name}: (.*)', out)[1]) >= goal
    assert Path('out/predictions.png').stat().st_size > 50_000


@pytest.mark.stack
def test_profile_counts_the_stock_maths_and_ours(capsys):
    cli('profile', 'upernet_rdnet_t_ade20k', '--shape', 128, 128, '--repeats', 1)
    out = capsys.readouterr().out
    stock, ours = (float(value) for value in re.findall(r'([\d.]+) G', out))
    assert '58,274,180' in out and stock == pytest.approx(961 / 64, rel=0.02) and ours < 0.6 * stock
    assert int(re.search(r'(\d+) MiB', out)[1]) > 0
