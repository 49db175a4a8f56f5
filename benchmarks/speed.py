"""Time our models beside the stock stack, in one run, on whatever device is here.

Stock is timm's RDNet through `TIMMBackbone`, under the toolbox's own heads and optimizer code.
Both sides get the same weights, input and precision. Usage: python benchmarks/speed.py [CASE...]
"""

import argparse
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version

import torch
from mmengine.logging import MMLogger
from mmengine.optim import build_optim_wrapper

from rdnet_mm.analysis import cost
from rdnet_mm.cli.common import load_config
from rdnet_mm.engine.building import class_count, model_of, with_stock_parts
from rdnet_mm.engine.samples import random_batch

DEVICE = torch.device('cuda' if torch.cuda.is_available() else 'cpu')
MIB = 2**20


@dataclass
class Side:
    """One of the two things compared."""

    work: Callable[[], object]
    saved_bytes: Callable[[], int] | None = None


def stock_config(cfg):
    stock = with_stock_parts(cfg)
    backbone = cfg.model.backbone
    stock.model.backbone = dict(
        type='mmpretrain.TIMMBackbone',
        model_name=f'rdnet_{backbone.arch}',
        features_only=True,
        drop_path_rate=backbone.drop_path_rate,
    )
    stock.optim_wrapper = dict(
        type='AmpOptimWrapper' if DEVICE.type == 'cuda' else 'OptimWrapper',
        optimizer=cfg.optim_wrapper.optimizer,
        paramwise_cfg=dict(flat_decay_mult=0.0),
    )
    if DEVICE.type == 'cuda':
        stock.optim_wrapper.dtype = 'bfloat16' if torch.cuda.is_bf16_supported() else 'float16'
    return stock


def training_step(name, batch_size, shape):
    cfg = load_config(name)
    batch = random_batch(cfg.default_scope, batch_size, shape, class_count(cfg))
    configs = stock_config(cfg), cfg
    models = [model_of(config).to(DEVICE) for config in configs]
    models[1].load_state_dict(models[0].state_dict())

    def side(config, model):
        optimizer = build_optim_wrapper(model, config.optim_wrapper)

        def forward():
            with optimizer.optim_context(model):
                return model(**model.data_preprocessor(deepcopy(batch), True), mode='loss')

        return Side(
            lambda: model.train_step(deepcopy(batch), optimizer),
            lambda: cost.saved_bytes(forward, model),
        )

    return list(map(side, configs, models))


CASES = {
    'upernet-step': partial(training_step, 'upernet_rdnet_t_ade20k', 2, (512, 512)),
}


def compare(stock, ours, unit, digits):
    return f'{stock:.{digits}f} → {ours:.{digits}f} {unit}'


def report(name, sides, repeats):
    seconds = cost.median_seconds([side.work for side in sides], DEVICE, repeats)
    peak = [cost.peak_bytes(side.work, DEVICE) / MIB for side in sides]
    cells = [name, compare(*seconds, 's', 3), f'{seconds[0] / seconds[1]:.2f}×']
    cells += [compare(*peak, 'MiB', 0), f'{peak[1] / peak[0]:.2f}×']
    if sides[0].saved_bytes:
        saved = [side.saved_bytes() / MIB for side in sides]
        cells += [compare(*saved, 'MiB', 0), f'{saved[1] / saved[0]:.2f}×']
    print('|', ' | '.join(cells), '|', flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('cases', nargs='*', metavar='CASE', help=', '.join(CASES))
    parser.add_argument('--repeats', type=int, default=20 if DEVICE.type == 'cuda' else 3)
    args = parser.parse_args()
    MMLogger.get_instance('benchmark', log_level='ERROR')
    packages = ', '.join(f'{name} {version(name)}' for name in ('torch', 'timm'))
    print(f'{cost.hardware(DEVICE)}; {packages}; medians of {args.repeats}\n')
    print('| Case | Time, stock → ours | Speed | Peak memory | | Saved for backward | |')
    print('|---' * 7 + '|')
    for name in args.cases or CASES:
        torch.manual_seed(0)
        report(name, CASES[name](), args.repeats)


if __name__ == '__main__':
    main()
