"""The cost model's counts, against ones that can be worked out on paper."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils import flop_counter

from benchmarks.cost_model import cards, shapes
from benchmarks.cost_model.operators import Cost
from benchmarks.cost_model.trace import Op, Trace


@pytest.fixture
def hollow(pretend_gpu, monkeypatch):
    """Makes a bfloat16 tensor of a given shape that has no values."""
    monkeypatch.setattr(pretend_gpu, 'compute', shapes.compute)
    return lambda *shape: shapes.hollow(torch.empty(shape, dtype=torch.bfloat16, device='meta'))


def costs(work):
    return [op.cost for op in Trace(work, {}).ops if op.cost.launches]


@pytest.mark.gpu
def test_a_matmul_and_its_peak_memory(hollow):
    a, b = hollow(4096, 512), hollow(512, 1024)
    read, written = 2 * (4096 * 512 + 512 * 1024), 2 * 4096 * 1024
    assert costs(lambda: a @ b) == [Cost(1, read, written, 2 * 4096 * 512 * 1024, True)]
    assert Trace(lambda: (a @ b).relu().relu(), {}).peak == 2 * written


@pytest.mark.gpu
def test_a_conv_pays_for_its_bias_and_for_a_change_of_layout(hollow):
    x, weight = hollow(8, 20, 30, 64).permute(0, 3, 1, 2), hollow(32, 3, 3, 64).permute(0, 3, 1, 2)
    bias, contiguous = hollow(32), weight.contiguous()
    (plain,) = costs(lambda: F.conv2d(x, weight, padding=1))
    assert (plain.launches, plain.flops) == (1, 2 * 8 * 20 * 30 * 32 * 64 * 9)
    (biased,) = costs(lambda: F.conv2d(x, weight, bias, padding=1))
    assert (biased.launches, biased.written) == (2, 2 * plain.written)
    (converted,) = costs(lambda: F.conv2d(x, contiguous, padding=1))
    assert (converted.launches, converted.read) == (2, plain.read + 2 * weight.numel())


@pytest.mark.gpu
def test_a_custom_op_is_one_launch_with_its_own_flops(hollow):
    @torch.library.custom_op('cost_model_test::cube', mutates_args=(), device_types='cuda')
    def cube(x: torch.Tensor) -> torch.Tensor:
        return x * x * x

    cube.register_fake(lambda x: torch.empty_like(x))
    register = flop_counter.register_flop_formula(torch.ops.cost_model_test.cube)
    register(lambda shape, **_: 2 * shape.numel())
    x = hollow(1000)
    assert costs(lambda: cube(x)) == [Cost(1, 2000, 2000, 2000, True)]


@pytest.mark.gpu
def test_backward_is_booked_to_the_part_that_ran_forward(hollow):
    first, second = (shapes.hollow_out(torch.nn.Linear(8, 8, False).bfloat16()) for _ in range(2))
    x, parts = hollow(4, 8), {'first': (first, 'forward'), 'second': (second, 'forward')}
    ops = Trace(lambda: second(first(x)).sum().backward(), parts).ops
    booked = [op.part for op in ops if op.name == 'mm']
    assert booked == ['first', 'second', 'second', 'second', 'first']


def test_the_host_runs_ahead_of_the_card_until_a_sync():
    card = cards.Card(tensor_cores=1e12, float32=1e12, bandwidth=1e9, share=1)
    long, short = Op('long', Cost(1, read=10**6)), Op('short', Cost(1))
    busy = cards.HOST_LAUNCH + 1e-3 + cards.SHORTEST_KERNEL
    assert card.seconds([long, *[short] * 100]) == pytest.approx(busy + 100 * cards.SHORTEST_KERNEL)
    stalled = card.seconds([long, Op('item', Cost(), sync='item'), *[short] * 100])
    assert stalled == pytest.approx(busy + 101 * cards.HOST_LAUNCH + cards.SHORTEST_KERNEL)
