"""`demo`, `list`, `profile` and `analyze`."""

import json
import re
import sys
from pathlib import Path

import pytest

from rdnet_mm.cli.demo import GOALS
from rdnet_mm.weights.zoo import zoo
from tests.helpers import ROOT, cli, cli_error, last_checkpoint, python, read_metrics, shell


def test_help_needs_no_torch():
    code = 'import sys, rdnet_mm.cli as c\ntry: c.main(["train", "--help"])\n'
    assert 'False' in python(code + 'finally: print("torch" in sys.modules)')
    assert 'train' in shell(sys.executable, '-m', 'rdnet_mm', '--help')


def test_list_names_every_config_and_its_weights(capsys):
    cli('list')
    out = capsys.readouterr().out
    assert all(name in out for name in zoo()) and 'hf://naver-ai/rdnet_tiny.nv_in1k' in out


@pytest.mark.slow
@pytest.mark.parametrize('task', GOALS)
def test_the_demo_learns_and_draws(task, capsys):
    cli('demo', '--task', task, '--out', 'out')
    out = capsys.readouterr().out.partition('did not train on')[2]
    for name, goal in GOALS[task].items():
        assert float(re.search(f'{name}: (.*)', out)[1]) >= goal
    assert Path('out/predictions.png').stat().st_size > 50_000


@pytest.mark.stack
def test_profile_counts_the_stock_maths_and_ours(capsys):
    cli('profile', 'upernet_rdnet_t_ade20k', '--shape', 128, 128, '--repeats', 1)
    out = capsys.readouterr().out
    stock, ours = (float(value) for value in re.findall(r'([\d.]+) G', out))
    assert '58,274,180' in out and stock == pytest.approx(961 / 64, rel=0.02) and ours < 0.6 * stock
    assert int(re.search(r'(\d+) MiB', out)[1]) > 0


def test_analyze_diversity_agrees_with_the_metric(demos, trained):
    config, data = ROOT / 'benchmarks/configs/lcfnet_cifar10.py', ('--data-root', demos['cls'].root)
    cli('train', config, *data, '--work-dir', 'run', '--max-iters', 8, '--total-batch', 8)
    checkpoint = last_checkpoint('run')
    cli('test', config, checkpoint, *data, '--out', 'metrics.json', '--out-item', 'metrics')
    cli('analyze', 'diversity', config, checkpoint, *data, '--out', 'out')
    metrics, table = (
        read_metrics('metrics.json'),
        json.loads(Path('out/diversity.json').read_text()),
    )
    assert table['top1'] == pytest.approx(metrics['accuracy/top1'])
    for name in 'strength', 'top1_3':
        assert table[name] == pytest.approx(metrics[f'subnets/{name}'])
    assert Path('out/diversity.png').exists()
    assert 'LCFHead' in cli_error('analyze', 'diversity', demos['cls'].config, trained('cls'))
