import pytest

from tests.engine.tiny_runs import boxes, tiny_config, train


@pytest.mark.parametrize(
    ('loop', 'validated'),
    [
        (dict(by_epoch=False, max_iters=60, val_begin=30, val_interval=1), [3, 4, 5, 6]),
        (dict(by_epoch=True, max_epochs=20, val_begin=15), [6]),
        (dict(by_epoch=False, max_iters=60, val_begin=61), []),
    ],
)
def test_a_shortened_run_begins_to_validate_at_the_same_share(demos, loop, validated, monkeypatch):
    steps = []
    cfg = tiny_config(boxes(demos), scores=[1] * 6, train_cfg=loop, max_steps=6)
    monkeypatch.setattr(
        'rdnet_mm.engine.training.loops.StepLoop.validate', lambda loop: steps.append(loop.iter)
    )
    train(cfg)
    assert steps == validated
