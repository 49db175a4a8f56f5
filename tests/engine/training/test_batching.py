from itertools import islice

import pytest
import torch
from mmengine.dataset import DefaultSampler, InfiniteSampler, default_collate, pseudo_collate

from rdnet_mm.engine.training.batching import BatchPlan, StepBatchSampler
from rdnet_mm.errors import UserError


def steps_of(monkeypatch, kind, total, limit, ranks, images=50):
    """Each step's shares, a list for each rank."""
    per_rank = []
    for rank in range(ranks):
        monkeypatch.setattr('mmengine.dataset.sampler.get_dist_info', lambda r=rank: (r, ranks))
        plan = BatchPlan(total, limit, ranks, rank)
        per_rank.append(list(islice(StepBatchSampler(kind(range(images), seed=0), limit, plan), 9)))
    return list(zip(*per_rank, strict=True))


@pytest.mark.parametrize('ranks', [2, 3, 5, 16])
def test_a_step_holds_the_same_images_on_any_number_of_ranks(monkeypatch, ranks):
    alone, spread = (steps_of(monkeypatch, InfiniteSampler, 16, 4, n) for n in (1, ranks))
    assert [sorted(i for share in step for i in share) for step in spread] == [
        sorted(share) for (share,) in alone
    ]


@pytest.mark.parametrize('ranks', [1, 2, 3])
def test_an_epoch_covers_the_data_in_whole_steps(monkeypatch, ranks):
    steps = steps_of(monkeypatch, DefaultSampler, 16, 4, ranks)
    assert [sum(map(len, step)) for step in steps] == [16] * 4
    assert {i for step in steps for share in step for i in share} == set(range(50))


@pytest.mark.parametrize(('limit', 'ranks'), [(4, 1), (3, 1), (2, 3), (4, 5), (100, 2)])
def test_micro_batches_keep_to_the_limit_and_weigh_every_image_alike(limit, ranks):
    for rank in range(ranks):
        plan = BatchPlan(16, limit, ranks, rank)
        share = list(range(plan.share(0)))
        parts = plan.split(dict(inputs=share, data_samples=share))
        assert len(parts) == plan.micro_batches
        assert [i for part, _ in parts for i in part['inputs']] == share
        for part, weight in parts:
            assert 0 < len(part['inputs']) <= limit
            assert weight / len(part['inputs']) / ranks == pytest.approx(1 / 16)


@pytest.mark.parametrize('collate', [pseudo_collate, default_collate])
@pytest.mark.parametrize('size', [2, 4])
def test_a_micro_batch_keeps_every_view_of_its_samples(collate, size):
    samples = [
        dict(inputs=[torch.full((3, 2, 2), i), torch.full((3, 2, 2), -i)], data_samples=str(i))
        for i in range(size)
    ]
    _, (second, _) = BatchPlan(size, size // 2, 1).split(collate(samples))
    expected = collate(samples[size // 2 :])
    torch.testing.assert_close(second['inputs'], expected['inputs'])
    assert list(second['data_samples']) == list(expected['data_samples'])


@pytest.mark.parametrize(('limit', 'ranks'), [(2, 32), (1, 3)])
def test_an_impossible_split_says_what_to_change(limit, ranks):
    with pytest.raises(UserError, match='--total-batch'):
        BatchPlan(16, limit, ranks)
