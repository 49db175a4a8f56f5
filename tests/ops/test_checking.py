"""A kernel is used only once it has passed its check on the device."""

import logging
import sys
import time
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from rdnet_mm.errors import UserError
from rdnet_mm.ops import checking, dispatch
from rdnet_mm.ops.registry import fast_ops
from tests.helpers import ROOT, python

FAST_OPS = fast_ops()
CPU = torch.device('cpu')
#: The seconds that a GPU takes over the toy op's torch form.
STEP = 1e-4


@pytest.mark.stack
@pytest.mark.parametrize('name', FAST_OPS)
def test_each_torch_form_agrees_with_its_reference(name, device):
    op, device = FAST_OPS[name], torch.device(device)
    for dtype in {torch.float32, dispatch.training_dtype(device.type)}:
        assert checking.compare(op, op.torch_form, device, dtype).problem is None


def test_a_gradient_of_zero_is_no_disagreement():
    """At this width, no box of the example falls on one of the levels."""
    op, variant = FAST_OPS['RoIAlign'], (64, 7, 7)
    assert checking.compare(op, op.reference, CPU, torch.float32, variant).problem is None


@pytest.mark.parametrize('name', ['NMS', 'box matching'])
def test_one_wrong_box_is_a_disagreement_under_autocast(name):
    def one_wrong(*args):
        result = FAST_OPS[name].reference(*args)
        result[0, 0] = not result[0, 0]
        return result

    assert 'disagrees' in checking.compare(FAST_OPS[name], one_wrong, CPU, torch.bfloat16).problem


def test_an_old_triton_is_named_as_the_reason(monkeypatch):
    monkeypatch.setitem(sys.modules, 'triton', SimpleNamespace(__version__='2.3.1'))
    monkeypatch.delitem(sys.modules, 'rdnet_mm.ops.kernels', raising=False)
    problem = checking.check_kernel(FAST_OPS['layer_norm'], CPU, torch.float32).problem
    assert 'needs Triton 3, which comes with torch 2.4, not 2.3.1' in problem


class Clocks:
    """The host's time, and the time at which the GPU will have run all that is queued."""

    def __init__(self, monkeypatch):
        self.host = self.gpu = 0.0

        def event(**_):
            mark = SimpleNamespace(synchronize=self.wait)
            mark.record = lambda: setattr(mark, 'time', max(self.host, self.gpu))
            mark.elapsed_time = lambda end: 1e3 * (end.time - mark.time)
            return mark

        monkeypatch.setattr(time, 'perf_counter', lambda: self.host)
        monkeypatch.setattr(torch.cuda, 'Event', event)
        monkeypatch.setattr(torch.cuda, 'synchronize', self.wait)
        monkeypatch.setattr(torch.cuda, '_sleep', lambda cycles: self.queue(cycles / 2e9))

    def queue(self, seconds):
        self.gpu = max(self.host, self.gpu) + seconds

    def wait(self, *_):
        self.host = max(self.host, self.gpu)


@pytest.fixture
def toy(monkeypatch):
    """Makes an op that computes x³, given its kernel form. `calls` counts each form's calls.

    Time is simulated, for a host that queues work and a GPU that runs it in order.
    """
    monkeypatch.setenv('RDNET_MM_FAST', 'auto')
    monkeypatch.setattr(checking, '_is_interpreted', lambda: False)  # time it as on a real GPU
    monkeypatch.setattr(dispatch, 'FAST_OPS', {})
    monkeypatch.setattr(checking.logger, 'propagate', True)
    clocks, calls = Clocks(monkeypatch), Counter()

    def counted(name, function, seconds, launching=0.0):
        def form(x):
            calls[name] += 1
            clocks.host += launching
            clocks.queue(seconds)
            return function(x)

        return form

    def make(kernel, seconds=STEP, launching=0.0):
        return dispatch.FastOp(
            'cube',
            counted('reference', lambda x: x**3, STEP),
            counted('torch', lambda x: x * x * x, STEP),
            lambda make, channels=3: (make.features(channels),),
            counted('kernel', kernel, seconds, launching),
            variant=lambda x: (x.shape[1],),
        )

    make.calls = calls
    return make


def features(channels=3):
    return torch.randn(2, channels, 4, 4, device='cuda', requires_grad=True)


def form_used(op, calls, x):
    op(x)
    calls.clear()
    torch.testing.assert_close(op(x), x**3)
    (form,) = calls.elements()
    return form


def no_compiler(x):
    raise RuntimeError('Failed to find C compiler.')


@pytest.mark.gpu
@pytest.mark.parametrize(
    ('kernel', 'seconds', 'reason'),
    [
        (no_compiler, 1, 'does not build (RuntimeError: Failed to find C compiler.)'),
        (lambda x: x**3 * 1.01, 1, 'disagrees'),
        (lambda x: x**3 * torch.nan, 1, 'disagrees'),
        (lambda x: x * x.detach() ** 2, 1, 'disagrees'),  # only in its gradient
        (lambda x: x**3, 2, 'takes 2.0 times as long'),
    ],
)
def test_a_bad_kernel_gives_way_with_one_log_line(toy, caplog, kernel, seconds, reason):
    op = toy(kernel, seconds * STEP)
    with caplog.at_level(logging.WARNING):
        assert [form_used(op, toy.calls, features(c)) for c in (3, 5)] == ['torch', 'torch']
    (record,) = caplog.records
    assert reason in record.message and 'cube' in record.message


@pytest.mark.gpu
def test_a_good_kernel_is_checked_once_for_each_width(toy, caplog):
    op = toy(lambda x: x**3 if x.shape[1] < 5 else x, seconds=1.2 * STEP)
    assert form_used(op, toy.calls, features(3)) == 'kernel'
    assert not caplog.records
    assert form_used(op, toy.calls, features(5)) == 'torch'


@pytest.mark.gpu
def test_a_faster_kernel_is_kept_though_it_takes_longer_to_launch(toy):
    op = toy(lambda x: x**3, seconds=STEP / 2, launching=3 * STEP)
    assert form_used(op, toy.calls, features()) == 'kernel'


@pytest.mark.gpu
def test_a_later_refusal_does_not_change_what_checkpointing_recomputes(toy):
    op, x = toy(lambda x: (x.flatten() ** 3).view_as(x) if x.shape[1] < 5 else x), features(3)
    out = checkpoint(op, x, use_reentrant=False)
    assert form_used(op, toy.calls, features(5)) == 'torch'
    out.sum().backward()
    torch.testing.assert_close(x.grad, 3 * x**2)


@pytest.mark.gpu
def test_a_deterministic_run_can_check_against_a_reference_that_is_not(toy):
    def reference(x):
        torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))  # it has no deterministic form
        return x**3

    op = replace(toy(lambda x: x**3), reference=reference)
    torch.use_deterministic_algorithms(True)
    try:
        assert form_used(op, toy.calls, features()) == 'kernel'
        assert torch.are_deterministic_algorithms_enabled()
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.gpu
@pytest.mark.parametrize(('mode', 'form'), [('always', 'kernel'), ('never', 'reference')])
def test_the_switch_skips_the_check(toy, monkeypatch, mode, form):
    monkeypatch.setenv('RDNET_MM_FAST', mode)
    toy(lambda x: x)(features())
    assert toy.calls == {form: 1}


def test_an_unknown_mode_is_refused(toy, monkeypatch):
    monkeypatch.setenv('RDNET_MM_FAST', '0')
    with pytest.raises(UserError, match='RDNET_MM_FAST=0 must be one of auto, always, never'):
        toy(lambda x: x)(torch.ones(1))


@pytest.mark.gpu
def test_the_check_leaves_the_run_as_it_was(toy):
    x = features()
    state = torch.get_rng_state()
    with torch.inference_mode():
        assert form_used(toy(lambda x: x**3), toy.calls, x) == 'kernel'
    # Checkpointing counts the tensors that are saved, and the check runs only the first time.
    checkpoint(toy(lambda x: x**3), x, use_reentrant=False).sum().backward()
    torch.testing.assert_close(x.grad, 3 * x**2)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.gpu
def test_running_out_of_memory_does_not_condemn_a_kernel(toy):
    failures = [torch.cuda.OutOfMemoryError('CUDA out of memory.')]

    def kernel(x):
        if failures:
            raise failures.pop()
        return x**3

    op = toy(kernel)
    with pytest.raises(torch.cuda.OutOfMemoryError):
        op(features())
    assert form_used(op, toy.calls, features()) == 'kernel'


@pytest.mark.gpu
def test_without_triton_a_network_runs_on_its_torch_forms(pretend_gpu):
    output = python(
        """
import sys
sys.modules['triton'] = None
from tests.pretend_gpu import runtime
runtime.install()
import torch
from rdnet_mm.nn import RDNet
model, x = RDNet(dict(depths=(1, 1, 1, 1))), torch.randn(1, 3, 32, 32)
expected = model(x)[0].detach()
with torch.autocast('cuda', torch.bfloat16):
    got = model.cuda()(x.cuda())[0].float().cpu()
assert (got - expected).norm() / expected.norm() < 2**-6
""",
        RDNET_MM_FAST='auto',
        PYTHONPATH=ROOT,
    )
    refused = [line.split()[4] for line in output.splitlines() if 'does not build' in line]
    assert refused == ['layer_norm', 'mix', 'scale_channels']
