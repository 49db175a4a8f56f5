from pathlib import Path

import pytest
import torch
from mmengine.runner import Runner

from rdnet_mm.cfg.walk import plain
from rdnet_mm.engine.checkpoints.load import read
from tests.engine.tiny_runs import folders, tiny_config, train


@pytest.mark.parametrize('options', [{}, dict(by_epoch=False, save_optimizer=False)])
def test_a_checkpoint_holds_what_mmengine_would_save(demos, options):
    cfg = tiny_config(folders(demos), 'mmpretrain', hooks=[dict(type='EMAHook')], epochs=1)
    runner = train(cfg, param_scheduler=[dict(type='StepLR', step_size=1)])
    runner.save_checkpoint('run', 'ours.pth', **options)
    Runner.save_checkpoint(runner, 'run', 'stock.pth', **options)
    ours, stock = read('run/ours.pth'), torch.load('run/stock.pth', weights_only=False)
    assert list(ours) == list(stock)
    for key in 'state_dict', 'ema_state_dict':
        torch.testing.assert_close(ours[key], stock[key], rtol=0, atol=0)
    for key in stock.keys() & {'optimizer', 'param_schedulers'}:
        assert repr(ours[key]) == repr(plain(stock[key]))
    del stock['meta']['time']
    assert {key: ours['meta'][key] for key in stock['meta']} == plain(stock['meta'])


def test_validating_after_training_leaves_the_checkpoints_in_place(demos):
    runner = train(tiny_config(folders(demos), 'mmpretrain', scores=[0.5], epochs=1))
    assert runner.val()['score'] == 0.5
    assert Path('run/epoch_1.pth').is_file() and not list(Path('run').glob('before_*'))
