import pytest
import torch
from mmengine.optim import AmpOptimWrapper
from mmengine.registry import OPTIM_WRAPPERS

from rdnet_mm.engine.optim.wrapper import AutoAmpOptimWrapper, portable
from tests.engine.tiny_runs import boxes, tiny_config, train

pytestmark = pytest.mark.stack
cpu_only = pytest.mark.skipif(torch.cuda.is_available(), reason='is about machines with no GPU')


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


@cpu_only
def test_a_stock_amp_config_runs_on_a_cpu_in_float32():
    optimizer = sgd(torch.nn.Linear(2, 2))
    with pytest.raises(AssertionError, match='only available'):
        AmpOptimWrapper(optimizer=optimizer)
    cfg = portable(dict(type='AmpOptimWrapper', loss_scale='dynamic', optimizer=optimizer))
    assert OPTIM_WRAPPERS.build(cfg).dtype == torch.float32


@pytest.mark.gpu
@pytest.mark.parametrize('dtype', ['auto', 'float16'])
def test_a_gpu_trains_in_half_precision(dtype):
    model = torch.nn.Linear(4, 4).cuda()
    wrapper = AutoAmpOptimWrapper(dtype, loss_scale=dict(init_scale=8.0), optimizer=sgd(model))
    before = model.weight.detach().clone()
    with wrapper.optim_context(model):
        out = model(torch.ones(2, 4).cuda())
    wrapper.update_params(out.float().sum())
    assert out.element_size() == 2
    assert ('loss_scaler' in wrapper.state_dict()) == (out.dtype == torch.float16)
    torch.testing.assert_close(model.weight, before - 0.2)


def laid_out_otherwise(tensor):
    """The same values, with other strides on the axes of size 1, or else channels-first."""
    other = tensor.contiguous()
    return other.as_strided(other.shape, torch.empty(other.shape).stride())


@pytest.mark.skipif(torch.__version__ < '2.4', reason='needs a fused AdamW for the CPU')
@pytest.mark.parametrize('kernel', [1, 3])
def test_a_fused_optimizer_takes_gradients_and_moments_in_any_layout(device, kernel, request):
    if device == 'cuda':
        request.getfixturevalue('pretend_gpu').old_fused_rule = True
    start, gradient = torch.randn(2, 8, 4, kernel, kernel, device=device)
    plain = torch.nn.Parameter(start.clone())
    reference = torch.optim.AdamW([plain], lr=0.1, foreach=False)
    layout = torch.empty(start.shape, memory_format=torch.channels_last).stride()
    weight = torch.nn.Parameter(
        torch.empty_strided(start.shape, layout, device=device).copy_(start)
    )
    wrapper = AutoAmpOptimWrapper('float32', optimizer=torch.optim.AdamW([weight], 0.1, fused=True))
    for _ in range(2):
        plain.grad, weight.grad = gradient.clone(), laid_out_otherwise(gradient)
        assert weight.grad.stride() != weight.stride()
        reference.step()
        wrapper.step()
        torch.testing.assert_close(weight, plain)
        state = wrapper.state_dict()
        for name in 'exp_avg', 'exp_avg_sq':
            state['state'][0][name] = laid_out_otherwise(state['state'][0][name])
        wrapper.load_state_dict(state)


@pytest.mark.gpu
@pytest.mark.parametrize('task', ['seg', 'det', 'cls'])
def test_each_task_steps_under_the_fused_rule_of_older_torch(demos, pretend_gpu, task):
    pretend_gpu.old_fused_rule = True
    checkpoint = demos[task].train('run', '--total-batch', 2, '--max-iters', 1, '--no-validate')
    optimizer = torch.load(checkpoint, weights_only=True)['optimizer']
    assert {int(state['step']) for state in optimizer['state'].values()} == {1}
    assert all(group['fused'] for group in optimizer['param_groups'])


@pytest.mark.gpu
@pytest.mark.parametrize('dtype', ['float32', 'float16'])
def test_clipping_logs_the_norm_and_the_step_waits_for_the_device_once(demos, pretend_gpu, dtype):
    optimizer = dict(type='AdamW', lr=0.1, fused=True)
    wrapper = dict(optimizer=optimizer, clip_grad=dict(max_norm=0.1))
    ours = dict(wrapper, type='AutoAmpOptimWrapper', dtype=dtype, loss_scale=dict(init_scale=8.0))
    cfg = tiny_config(boxes(demos), epochs=1)
    stock = train(cfg, 'stock', 'Runner', optim_wrapper=dict(wrapper, _delete_=True))
    with pretend_gpu.counting_syncs() as syncs:
        runner = train(cfg, optim_wrapper=dict(ours, _delete_=True))
    got, expected = (r.message_hub.get_scalar('train/grad_norm').data[0] for r in (runner, stock))
    assert got[0] == pytest.approx(expected[0], rel=1e-6 if dtype == 'float32' else 1e-2)
    in_steps = ('guard.py', 'loops.py', 'optim', 'accumulation.py', 'data_preprocessor.py')
    counts = [n for (_, place), n in syncs.items() if any(name in place for name in in_steps)]
    assert [n for n in counts if n % 3 == 0] == [3], syncs
