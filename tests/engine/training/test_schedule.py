import pytest

from rdnet_mm.engine.training.schedule import fit_schedule
from rdnet_mm.errors import UserError

WARM_UP = dict(type='LinearLR', start_factor=0.001, end=500, by_epoch=False)
STEPS = dict(type='MultiStepLR', milestones=[8, 11], begin=0, end=12)


def test_epochs_and_steps_shrink_alike():
    warm_up, steps = fit_schedule([WARM_UP, STEPS], 12_000, 1200, epoch_steps=1000)
    assert (warm_up['end'], steps['milestones'], steps['end']) == (50, [800, 1100], 1200)
    assert not steps['by_epoch']


def test_a_warm_up_too_short_to_finish_is_dropped():
    assert [s['type'] for s in fit_schedule([WARM_UP, STEPS], 12_000, 12, 1000)] == ['MultiStepLR']


def test_a_longer_run_keeps_its_warm_up_and_stretches_the_rest():
    decay = dict(type='PolyLR', begin=500, end=1000, by_epoch=False)
    steps = dict(type='MultiStepLR', milestones=[800], by_epoch=False)
    warm_up, decay, steps = fit_schedule([WARM_UP, decay, steps], 1000, 3000, 10)
    assert (warm_up['end'], decay['begin'], decay['end']) == (500, 500, 3000)
    assert steps['milestones'] == [2400]


def test_a_schedule_with_no_length_is_refused():
    with pytest.raises(UserError, match='ExponentialLR'):
        fit_schedule([dict(type='ExponentialLR', gamma=0.9)], 100, 10, 10)
