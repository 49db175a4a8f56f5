"""Train each shipped config, and each kind that `new` writes, for two steps on two CPU ranks.

The weights and images are random. Exits non-zero on a failure.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.two_ranks import RankFailed, train_on_two_ranks
from rdnet_mm.cli import main as rdnet_mm
from rdnet_mm.compat.noise import quiet
from rdnet_mm.data.shapes import write_dataset
from rdnet_mm.weights.backbones import BACKBONES
from rdnet_mm.weights.zoo import zoo

#: Such as 'new:seg:rdnet_t'. 'boxes' is detection with no masks.
NEW = [f'new:{task}:{name}' for task in ('seg', 'det', 'boxes', 'cls') for name in BACKBONES]


def write_new(name, folder):
    """Run `rdnet-mm new` as an entry of `NEW` says, on generated data. Returns the config."""
    _, task, backbone = name.split(':')
    data, config = Path(folder, 'data'), Path(folder, 'new.py')
    write_dataset('det' if task == 'boxes' else task, data, train=12, val=6)
    for path in data.glob('*.json') if task == 'boxes' else ():
        coco = json.loads(path.read_text())
        for annotation in coco['annotations']:
            del annotation['segmentation']
        path.write_text(json.dumps(coco))
    with quiet():
        rdnet_mm(['new', str(data), '--backbone', backbone, '--out', str(config)])
    return config


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('names', nargs='*', metavar='NAME', default=[*zoo(), *NEW])
    parser.add_argument('--side', type=int, default=64, help="the images' height and width")
    args = parser.parse_args()
    failures = 0
    for name in args.names:
        with tempfile.TemporaryDirectory() as folder:
            try:
                config = write_new(name, folder) if name in NEW else name
                outcome = 'losses {:.3f}, {:.3f}'.format(*train_on_two_ranks(config, args.side))
            except RankFailed as error:
                outcome, failures = f'FAILED: {error}', failures + 1
        print(f'{name:38} {outcome}', flush=True)
    print(f'\n{len(args.names) - failures} of {len(args.names)} train on two ranks')
    sys.exit(bool(failures))


if __name__ == '__main__':
    main()
