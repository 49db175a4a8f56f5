"""Try LCFNet's central claim: does a negative λ lower the correlation and raise the accuracy?

Trains `configs/lcfnet_cifar10.py` at each λ and seed, and prints means ± standard deviations.
"""

import argparse
from pathlib import Path
from statistics import mean, stdev

from rdnet_mm.cfg.overrides import set_data_root
from rdnet_mm.cli.common import build_runner, load_config
from rdnet_mm.engine.options import set_loader_defaults

CONFIG = Path(__file__).parent / 'configs/lcfnet_cifar10.py'
COLUMNS = {
    'Top-1 (%)': ('accuracy/top1', 1),
    'Correlation': ('subnets/correlation', 3),
    'Strength': ('subnets/strength', 3),
}


def train(data_root, work_dir, weight, seed):
    options = [f'model.head.loss.weight={weight}', f'randomness.seed={seed}', 'log_level=ERROR']
    cfg = load_config(str(CONFIG), options)
    cfg.work_dir = str(work_dir / f'lambda_{weight}_seed_{seed}')
    set_data_root(cfg, data_root)
    set_loader_defaults(cfg)
    runner = build_runner(cfg, ('train', 'val'))
    runner.train()
    return [runner.message_hub.get_scalar(f'val/{key}').current() for key, _ in COLUMNS.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('data_root', help='CIFAR-10, as a folder per class under train/ and val/')
    parser.add_argument('--work-dir', type=Path, default='work_dirs/decorrelation')
    args = parser.parse_args()
    print('| λ |', ' | '.join(COLUMNS), '|\n' + '|---' * (len(COLUMNS) + 1) + '|')
    for weight in (0.7, 0.0, -0.7):
        runs = [train(args.data_root, args.work_dir, weight, seed) for seed in range(3)]
        cells = [
            f'{mean(values):.{digits}f} ± {stdev(values):.{digits}f}'
            for values, (_, digits) in zip(zip(*runs, strict=True), COLUMNS.values(), strict=True)
        ]
        print(f'| {weight} |', ' | '.join(cells), '|', flush=True)


if __name__ == '__main__':
    main()
