"""The pretend GPU refuses, waits and counts as CUDA does. Every other `gpu` test leans on that."""

import sys

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import relative_error
from tests.pretend_gpu import __main__, runtime


@pytest.mark.gpu
@pytest.mark.parametrize(
    ('mistake', 'message'),
    [
        (lambda x: x + torch.ones(4), 'one device'),
        (lambda x: torch.ones(()).add_(x.sum()), 'one device'),
        (lambda x: torch.ones(4)[x[0].long()], 'one device'),
        (lambda x: x @ x.bfloat16(), 'one dtype'),
        (lambda x: F.layer_norm(x.bfloat16(), (4,), x[0]), 'one dtype'),
        (lambda x: x.long() @ x.long(), 'no kernel'),
        (lambda x: x.numpy(), 'to numpy'),
    ],
)
def test_it_refuses_what_cuda_does(pretend_gpu, mistake, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        mistake(torch.ones(4, 4, device='cuda'))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ('work', 'reasons'),
    [
        (lambda x: (x * 2).sum().clamp(min=torch.tensor(1.0)), []),
        (lambda x: torch.ones(3).to('cuda', non_blocking=True), []),
        (lambda x: x.__setitem__(x > 1, 0), []),
        (lambda x: x.sum().item(), ['_local_scalar_dense']),
        (lambda x: x.tolist(), ['to host']),
        (lambda x: x.new_tensor([1, 2]), ['to device']),
        (lambda x: x[x > 1], ['boolean index']),
        (lambda x: x[torch.tensor([0, 1])], ['index from host']),
        (lambda x: x.repeat_interleave(x.long()), ['repeat_interleave']),
        (lambda x: torch.cuda.synchronize(), ['synchronize']),
    ],
)
def test_it_counts_syncs_at_the_line_that_causes_them(pretend_gpu, work, reasons):
    x = torch.arange(4.0, device='cuda')
    with pretend_gpu.counting_syncs() as syncs:
        work(x)
    place = f'tests/gpu/test_pretend_gpu.py:{work.__code__.co_firstlineno}'
    assert syncs == {(reason, place): 1 for reason in reasons}


@pytest.mark.gpu
def test_a_non_blocking_download_arrives_only_with_a_sync(pretend_gpu):
    copy = torch.ones(3, device='cuda').to('cpu', non_blocking=True)
    assert copy.isnan().all()
    torch.cuda.synchronize()
    assert copy.tolist() == [1, 1, 1]


@pytest.mark.gpu
def test_a_data_loader_can_pin_what_its_workers_load(pretend_gpu):
    loader = torch.utils.data.DataLoader(range(4), 2, num_workers=1, pin_memory=True)
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]


@pytest.mark.gpu
def test_memory_runs_out_and_is_given_back(pretend_gpu):
    pretend_gpu.capacity = torch.cuda.memory_allocated() + 6000
    first = torch.zeros(1000, device='cuda')[:10]  # a view keeps all 4,000 bytes
    with pytest.raises(torch.cuda.OutOfMemoryError):
        torch.zeros(1000, device='cuda')
    del first
    assert not torch.zeros(1000, device='cuda').any()


@pytest.mark.gpu
def test_cudas_autocast_lists_and_accumulation_apply(pretend_gpu):
    x = torch.randn(4096, 8, device='cuda').bfloat16()
    with torch.autocast('cuda', torch.bfloat16):  # a CPU would leave this in bfloat16
        assert F.layer_norm(x, (8,)).dtype == torch.float32
    weight = torch.ones_like(x[0], requires_grad=True)
    F.layer_norm(x, (8,), weight).backward(x)
    assert relative_error(weight.grad, (F.layer_norm(x.double(), (8,)) * x).sum(0)) < 2**-8


@pytest.mark.gpu
def test_the_old_rule_of_fused_adam_compares_every_stride(pretend_gpu):
    weight = torch.zeros(4, 3, 1, 1, device='cuda', requires_grad=True)
    weight.grad = torch.ones(4, 1, 1, 3, device='cuda').permute(0, 3, 1, 2)
    optimizer = torch.optim.AdamW([weight], fused=True)
    optimizer.step()
    pretend_gpu.old_fused_rule = True
    with pytest.raises(RuntimeError, match='same dtype, device, and layout'):
        optimizer.step()


@pytest.mark.parametrize(('flags', 'status'), [([], 0), (['--required'], 1)])
def test_on_another_torch_it_skips_unless_it_is_required(flags, status, monkeypatch, capsys):
    monkeypatch.setattr(runtime, 'TORCH_RELEASES', ('1.0',))
    monkeypatch.setattr(sys, 'argv', ['pretend_gpu', *flags, 'pytest'])
    with pytest.raises(SystemExit) as stop:
        __main__.main()
    assert stop.value.code == status and runtime.misfit() in capsys.readouterr().err
