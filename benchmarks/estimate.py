"""Estimate our GPU time and memory beside stock's, with no GPU. A real GPU's figures outrank these.

Each case is traced on the pretend GPU and played through a roofline model: see `cost_model/`.
"""

import argparse
import warnings
from collections import Counter, defaultdict

from benchmarks.cost_model import shapes
from benchmarks.cost_model.cards import CARDS
from rdnet_mm.cli.common import load_plugin
from tests.pretend_gpu.runtime import install


def row(title, ops):
    costs = [op.cost for op in ops]
    return ' '.join(
        [
            f'{title[-52:]:52}',
            f'{sum(cost.launches for cost in costs):5} launches',
            f'{sum(cost.flops for cost in costs) / 1e12:6.2f} TFLOP',
            f'{sum(cost.read + cost.written for cost in costs) / 1e9:6.1f} GB',
            f'{sum(bool(op.sync) for op in ops):4} syncs',
            *(f'{1e3 * card.seconds(ops):7.1f} ms {name}' for name, card in CARDS.items()),
        ]
    )


def print_profile(ops, rows=14):
    for key in 'part', 'place', 'name':
        groups = defaultdict(list)
        for op in ops:
            groups[getattr(op, key)].append(op)
        slowest = sorted(groups, key=lambda title: -CARDS['H100'].seconds(groups[title]))
        print(*(row(title, groups[title]) for title in slowest[:rows]), '', sep='\n')
    syncs = Counter((op.sync, op.place) for op in ops if op.sync)
    for (reason, place), count in syncs.most_common(rows):
        print(f'{count:5} syncs: {reason} at {place}')


def main():
    warnings.simplefilter('ignore')
    install(compute=shapes.compute)
    load_plugin()  # mmengine looks for a device as it loads
    from mmengine.logging import MMLogger

    from benchmarks.cost_model.cases import CASES

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('cases', nargs='*', metavar='CASE', help=', '.join(CASES))
    parser.add_argument('--detail', action='store_true', help='ours by part, line and operator')
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f'{", ".join(unknown)}: the cases are {", ".join(CASES)}')
    MMLogger.get_instance('estimate', log_level='ERROR')
    for name in args.cases or CASES:
        stock, ours = CASES[name](stock=True), CASES[name](stock=False)
        print(row(f'{name}, stock', stock.ops), row(f'{name}, ours', ours.ops), sep='\n')
        speeds = (
            f'{card.seconds(stock.ops) / card.seconds(ours.ops):.2f}× the speed on the {title},'
            for title, card in CARDS.items()
        )
        print('  estimated:', *speeds, f'{ours.peak / stock.peak:.2f}× the memory', flush=True)
        if args.detail:
            print_profile(ours.ops)


if __name__ == '__main__':
    main()
