"""Take a real training step and a real test step with each shipped config, from random weights.

The images are random, and go in as a data loader would give them. Exits non-zero on a failure.
"""

import argparse
import time

import torch
from mmengine.device import get_device
from mmengine.logging import MessageHub, MMLogger
from mmengine.optim import build_optim_wrapper
from mmengine.registry import init_default_scope

from rdnet_mm.cli.common import load_config
from rdnet_mm.engine.authoring.swap import without_downloads
from rdnet_mm.engine.building import class_count, model_of
from rdnet_mm.engine.checkpoints import drop_pretrained, plain
from rdnet_mm.engine.configs import nodes
from rdnet_mm.engine.optim_wrapper import portable
from rdnet_mm.engine.samples import random_batch
from rdnet_mm.weights.zoo import zoo


def step(cfg, side):
    """Take both steps, and return the training loss."""
    cfg = without_downloads(cfg)
    init_default_scope(cfg.default_scope)
    model = model_of(cfg).to(get_device())
    drop_pretrained(model)
    model.init_weights()
    if cfg.default_scope == 'mmseg':
        model.data_preprocessor.size, model.data_preprocessor.size_divisor = (side, side), None
    optimizer = build_optim_wrapper(model, plain(portable(cfg.optim_wrapper)))
    learning = [p for p in model.backbone.parameters() if p.requires_grad]
    before = [p.detach().clone() for p in learning]

    def batch(count):
        made = random_batch(cfg.default_scope, count, (side, side), class_count(cfg))
        if cfg.default_scope == 'mmdet' and not any(
            n.get('with_mask') for n in nodes(cfg.train_dataloader)
        ):
            for sample in made['data_samples']:
                del sample.gt_instances.masks
        return made

    MessageHub.get_current_instance().update_info_dict({'iter': 0, 'epoch': 0})
    model.train()
    loss = model.train_step(batch(2), optimizer)['loss'].detach()
    model.eval()
    with torch.no_grad():
        (sample,) = model.test_step(batch(1))
    assert loss.isfinite(), 'the loss is not finite'
    assert not all(map(torch.equal, learning, before)), 'the backbone did not learn'
    assert any(key.startswith('pred_') for key, _ in sample.items()), 'nothing was predicted'
    return float(loss)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('names', nargs='*', metavar='NAME', default=list(zoo()))
    parser.add_argument('--side', type=int, default=128, help="the images' height and width")
    args = parser.parse_args()
    MMLogger.get_instance('benchmark', log_level='ERROR')
    for name in args.names:
        start = time.perf_counter()
        loss = step(load_config(name), args.side)
        print(f'{name:38} loss {loss:8.3f}  {time.perf_counter() - start:5.1f} s', flush=True)


if __name__ == '__main__':
    main()
