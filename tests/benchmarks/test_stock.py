import pytest
import torch
from mmengine.optim import build_optim_wrapper

from benchmarks.stock import stock_config, stock_optimizer
from rdnet_mm.cli.common import load_config
from rdnet_mm.engine.build import model_of


@pytest.mark.parametrize('name', ['upernet_rdnet_t_ade20k', 'mask_rcnn_rdnet_t_3x_coco'])
def test_stock_is_timed_with_our_optimizers_groups_and_settings(name):
    cfg = load_config(name)
    with torch.device('meta'):
        model, stock = model_of(cfg), model_of(stock_config(cfg))
    ours = build_optim_wrapper(model, cfg.optim_wrapper)
    theirs = stock_optimizer(stock, model, ours)
    only_ours = set(model.backbone.out_norms.parameters())

    def described(wrapper):
        return [
            group | {'params': [p.shape for p in group['params'] if p not in only_ours]}
            for group in wrapper.optimizer.param_groups
        ]

    assert described(theirs) == described(ours)
    assert theirs.optimizer.defaults['fused'] and len(described(theirs)) < 20
    assert theirs.clip_grad_kwargs == ours.clip_grad_kwargs
