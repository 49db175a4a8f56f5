"""Take a real training step and a real test step with each shipped config, from random weights.

The images are random, and go in as a data loader would give them. Exits non-zero on a failure.
"""

import argparse
import time

import torch
from mmengine.device import get_device
from mmengine.logging import MMLogger
from mmengine.optim import build_optim_wrapper
from mmengine.registry import init_default_scope

from rdnet_mm.cli.common import load_config
from rdnet_mm.engine.building import class_count, model_of
from rdnet_mm.engine.samples import random_batch
from rdnet_mm.weights import zoo


def step(name, side):
    """Returns the training loss."""
    cfg = load_config(name, ['model.backbone.init_cfg=None'])
    init_default_scope(cfg.default_scope)
    if cfg.default_scope == 'mmseg':
        cfg.model.data_preprocessor.size = (side, side)
    model = model_of(cfg).to(get_device())
    model.init_weights()
    optimizer = build_optim_wrapper(model, cfg.optim_wrapper)
    first = next(model.parameters())
    before = first.detach().clone()

    def batch(count):
        return random_batch(cfg.default_scope, count, (side, side), class_count(cfg))

    loss = model.train().train_step(batch(1 if cfg.default_scope == 'mmdet' else 2), optimizer)
    with torch.no_grad():
        (sample,) = model.eval().test_step(batch(1))
    assert loss['loss'].isfinite() and not torch.equal(first, before), f'{name} did not train'
    assert any(key.startswith('pred_') for key, _ in sample.items()), f'{name} did not predict'
    return float(loss['loss'].detach())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('names', nargs='*', metavar='NAME', default=list(zoo()))
    parser.add_argument('--side', type=int, default=128, help="the images' height and width")
    args = parser.parse_args()
    MMLogger.get_instance('benchmark', log_level='ERROR')
    for name in args.names:
        start = time.perf_counter()
        loss = step(name, args.side)
        print(f'{name:38} loss {loss:8.3f}  {time.perf_counter() - start:5.1f} s', flush=True)


if __name__ == '__main__':
    main()
