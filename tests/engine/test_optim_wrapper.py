import pytest
import torch
from mmengine.optim import AmpOptimWrapper
from mmengine.registry import OPTIM_WRAPPERS

from rdnet_mm.engine.optim_wrapper import AutoAmpOptimWrapper, portable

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
