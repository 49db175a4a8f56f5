import json
import signal
import sys
from dataclasses import replace
from random import Random

import numpy as np
import pytest
import torch
from mmengine.hooks import IterTimerHook
from mmpretrain.registry import MODELS
from PIL import Image
from scipy import stats
from torch.utils.flop_counter import FlopCounterMode

from projects.randnet import recipe, run, summary
from projects.randnet.backbone import Block, RandNet
from projects.randnet.recipe import top1_after_training, trial_config
from projects.randnet.spaces import (
    AUGMENTATIONS,
    BLOCKS,
    SHORTCUTS,
    SPACES,
    Arch,
    Layer,
    draw_trial,
)
from rdnet_mm.engine.training.signals import Stopped
from rdnet_mm.errors import UserError
from tests.helpers import ROOT, log_of, reset_mmengine, shell


def study(data, out, *flags):
    reset_mmengine()
    run.main([*map(str, ['--data', data, '--out', out, '--quick', '--networks', 2, *flags])])
    return json.loads((out / 'results.json').read_text())


@pytest.fixture(scope='module')
def whole(colours, tmp_path_factory):
    out = tmp_path_factory.mktemp('whole')
    return out, study(colours, out)


# Table 7: the budget in millions of parameters and in GFLOPs, the depths, and the widths.
@pytest.mark.parametrize(
    ('name', 'budget', 'depths', 'widths'),
    [
        ('A', (2, 2.5), (3, 6), (32, 96)),
        ('B', (4, 5), (3, 8), (64, 128)),
        ('C', (9, 10), (3, 12), (64, 192)),
        ('D', (9, 10), (3, 12), (64, 192)),
        ('E', (9, 10), (3, 12), (64, 192)),
    ],
)
@pytest.mark.parametrize('shortcut', SHORTCUTS)
def test_built_networks_fit_the_papers_budgets(name, budget, depths, widths, shortcut):
    space = SPACES[name]
    for index in range(3):
        trial = draw_trial(space, 0, shortcut, index)
        cfg = trial_config(trial, space, ROOT, list(map(str, range(200))))
        with torch.device('meta'), FlopCounterMode(display=False) as counter:
            model = MODELS.build(cfg.model)
            model(torch.empty(2, 3, 64, 64))
        parameters, macs = sum(p.numel() for p in model.parameters()), counter.get_total_flops() / 4
        assert space.cost(trial.arch) == (parameters, macs)
        assert budget[0] < parameters / 1e6 < budget[1] and budget[0] < macs / 1e9 < budget[1]
        assert depths[0] <= len(trial.arch.layers) <= depths[1]
        drawn = [trial.arch.channels, *(layer.inner_channels for layer in trial.arch.layers)]
        assert set(drawn) <= set(range(widths[0], widths[1] + 1, 8))
        assert trial.arch.block == ('pre_norm' if name in 'DE' else BLOCKS[index])


def test_sampling_covers_every_choice_and_follows_the_seed():
    trials = [draw_trial(SPACES['E'], 0, 'concat', index) for index in range(100)]
    _, kernels, norms, acts = map(
        set, zip(*(x for t in trials for x in t.arch.layers), strict=True)
    )
    assert kernels == {3, 5, 7, 9} and norms == {'BatchNorm', 'LayerNorm'}
    assert acts == {'ReLU', 'SiLU', 'Mish', 'GELU', 'LeakyReLU'}
    expected = {(name, value) for name, values in AUGMENTATIONS.items() for value in values}
    assert {(trial.variant, trial.strength) for trial in trials} == expected
    assert len({trial.arch for trial in trials}) == 100
    assert draw_trial(SPACES['E'], 0, 'concat', 7) == trials[7]
    assert draw_trial(SPACES['E'], 1, 'concat', 7).arch != trials[7].arch


def test_a_budget_that_nothing_fits_is_an_error():
    space = replace(SPACES['mini'], depths=range(1, 2), parameters=(0, 1))
    with pytest.raises(ValueError, match='No add network fits'):
        space.sample(Random(0), 'add', 'pre_norm')


@pytest.mark.parametrize('shortcut', SHORTCUTS)
@pytest.mark.parametrize('kind', BLOCKS)
def test_blocks_compute_their_definitions(kind, shortcut):
    block = Block(Arch(shortcut, kind, 8, (Layer(16, 5, 'BatchNorm', 'SiLU'),)), 0, 0)
    first, second = (layer for layer in block.body if isinstance(layer, torch.nn.Conv2d))
    x, act = torch.randn(4, 8, 6, 6), torch.nn.functional.silu

    def norm(x):
        return torch.nn.functional.batch_norm(x, None, None, training=True)

    if kind == 'pre_norm':
        new = second(act(norm(first(act(norm(x))))))
    else:
        new = norm(second(act(norm(first(x)))))
    joined = x + new if shortcut == 'add' else torch.cat([x, new], 1)
    torch.testing.assert_close(block(x), act(joined) if kind == 'post_norm' else joined)


def test_a_misspelt_shortcut_is_not_taken_for_addition():
    with pytest.raises(UserError, match="shortcut='cat' is unknown"):
        RandNet('cat', 'pre_norm', 8, [[8, 3, 'BatchNorm', 'ReLU']])


def test_the_summary_has_welchs_interval():
    add, concat = np.array([44.0, 47.5, 45.1, 43.2, 46.0]), np.array([47.0, 52.5, 44.8])
    results = [
        dict(shortcut=shortcut, variant='pre_norm', parameters=2e6, macs=3e9, top1=top1)
        for shortcut, scores in (('add', add), ('concat', concat))
        for top1 in scores.tolist()
    ]
    summaries = summary.summarise(results, BLOCKS)
    assert list(summaries) == ['all', 'pre_norm']
    errors = np.array([stats.sem(add), stats.sem(concat)]) ** 2
    freedom = errors.sum() ** 2 / (errors**2 / [4, 2]).sum()
    expected = stats.t.interval(0.95, freedom, concat.mean() - add.mean(), errors.sum() ** 0.5)
    assert summaries['all']['interval'] == pytest.approx(expected)
    row = '| all | concat | 3 | 3.000 ± 0.000 | 2.000 ± 0.000 | 48.1 ± 4.0 | +2.9 ('
    assert row in summary.table(summaries)
    curve = summary.draw(results, summaries, 'A').axes[0].lines[1]
    assert curve.get_xdata()[1:] == pytest.approx([47.5, 53, 55.2])
    assert curve.get_ydata() == pytest.approx([0, 1 / 3, 2 / 3, 1])


def test_a_study_reports_what_the_runner_scored(whole):
    out, results = whole
    names = [row['name'] for row in results['networks']]
    assert names == ['add_0000', 'add_0001', 'concat_0000', 'concat_0001']
    for row in results['networks']:
        assert f'accuracy/top1: {row["top1"]:.4f}' in log_of(out / 'networks' / row['name'])
    scores = [row['top1'] for row in results['networks']]
    assert results['summary']['all']['gain'] == pytest.approx(np.dot(scores, [-1, -1, 1, 1]) / 2)
    assert Image.open(out / 'cumulative_error.png').size == (500, 340)
    assert not list(out.rglob('*.pth'))


def test_jobs_that_stop_and_go_on_give_the_same_study(colours, whole, tmp_path, monkeypatch):
    out = tmp_path / 'split'
    second = study(colours, out, '--jobs', 2, '--job', 1)
    assert [row['name'] for row in second['networks']] == ['add_0001', 'concat_0001']

    def stop_second_network(self, runner, **_):
        if runner.work_dir.endswith('concat_0000'):
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(IterTimerHook, 'before_train_iter', stop_second_network)
        study(colours, out, '--jobs', 2, '--job', 0)
    assert list(out.glob('networks/concat_0000/*.pth'))
    finished = (out / 'networks/add_0000/result.json').stat().st_mtime_ns

    assert study(colours, out, '--jobs', 2, '--job', 0) == whole[1]
    assert (out / 'networks/add_0000/result.json').stat().st_mtime_ns == finished
    assert 'Resumed' in log_of(out / 'networks/concat_0000')


def test_a_network_that_diverges_is_counted_and_left_out(colours, tmp_path, monkeypatch, capsys):
    def config(trial, *rest):
        cfg = trial_config(trial, *rest)
        if trial.name == 'add_0000':
            cfg.optim_wrapper.optimizer.lr = 1e30
            cfg.total_batch = cfg.train_dataloader.batch_size = 2
        return cfg

    monkeypatch.setattr(recipe, 'trial_config', config)
    results = study(colours, tmp_path, '--networks', 3)
    assert results['diverged'] == {'add': 1, 'concat': 0}
    assert [row['name'] for row in results['networks'] if row['top1'] is None] == ['add_0000']
    assert [results['summary']['all'][name]['networks'] for name in SHORTCUTS] == [2, 3]
    assert 'diverged: 1 add, 0 concat' in capsys.readouterr().out


def test_studies_are_not_mixed_and_users_files_are_kept(colours, whole, tmp_path):
    with pytest.raises(UserError, match='holds a study with seed=0, not 1'):
        study(colours, whole[0], '--seed', 1)
    with pytest.raises(UserError, match='--job 2 must be from 0 to 1'):
        study(colours, tmp_path, '--jobs', 2, '--job', 2)
    with pytest.raises(UserError, match=r'no images in .*train'):
        study(tmp_path / 'nothing', tmp_path)
    with pytest.raises(UserError, match='where the data set looks'):
        study(colours, colours / 'train/results')
    (tmp_path / 'results.json').write_text('mine')
    with pytest.raises(UserError, match='pass --overwrite'):
        study(colours, tmp_path)
    assert (tmp_path / 'results.json').read_text() == 'mine'


@pytest.mark.parametrize(('index', 'variant'), list(enumerate(AUGMENTATIONS)))
def test_each_augmentation_reaches_training(colours, tmp_path, index, variant):
    space = replace(SPACES['mini'], augmented=True, optimizer='AdamW', batch_size=48)
    trial = draw_trial(space, 0, 'concat', index)
    assert trial.variant == variant
    classes = sorted(path.name for path in (colours / 'train').iterdir())
    weights = []
    for each in trial, replace(trial, variant='pre_norm'):
        folder = tmp_path / each.variant
        top1_after_training(trial_config(each, space, colours, classes), folder)
        weights.append(torch.load(folder / 'epoch_1.pth', weights_only=True)['state_dict'])
    assert not torch.equal(*(state['backbone.stem.0.weight'] for state in weights))


@pytest.mark.slow
def test_a_short_form_of_the_quick_script(colours, whole, tmp_path):
    flags = '--data', colours, '--out', tmp_path, '--quick', '--networks', 1
    printed = shell(sys.executable, ROOT / 'projects/randnet/run.py', *flags)
    assert 'A comparison needs two or more networks of each shortcut.' in printed
    results = json.loads((tmp_path / 'results.json').read_text())
    assert results['networks'] == whole[1]['networks'][::2]
