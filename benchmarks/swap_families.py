"""Swap the backbone in one config of each mmseg and mmdet family, and train it on two CPU ranks.

Prints a table. A family is out of scope if its original takes no step here, or has no multi-scale
backbone. Exits non-zero if a written config fails, or if under 90% of the rest can be swapped.
"""

import argparse
import gc
import re
import sys
import tempfile
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import yaml
from mmengine.registry import init_default_scope

from benchmarks.two_ranks import RankFailed, train_on_two_ranks
from rdnet_mm.authoring.trial import without_downloads
from rdnet_mm.authoring.wiring import probe
from rdnet_mm.cfg.walk import nodes
from rdnet_mm.cli import main as rdnet_mm
from rdnet_mm.cli.common import load_config, load_plugin
from rdnet_mm.compat.noise import quiet
from rdnet_mm.engine.build import build_model
from rdnet_mm.tasks import all_tasks

TASKS = {'Semantic Segmentation', 'Object Detection', 'Instance Segmentation'}
LARGEST_SIDE = 448
DDP_REFUSAL = 'Expected to have finished reduction'
WITH_LCFNET = (
    *('deeplabv3plus', 'ocrnet', 'pspnet', 'segformer', 'sem_fpn'),
    *('cascade_rcnn', 'detr', 'fcos', 'retinanet', 'solov2'),
)


def families():
    """Each family's first config for one of the tasks, with a ResNet-50 if it has one."""
    for toolbox in 'mmseg', 'mmdet':
        folder = Path(find_spec(toolbox).origin).parent / '.mim'
        for metafile in sorted(folder.glob('configs/*/metafile.y*ml')):
            listed = yaml.load(metafile.read_bytes(), yaml.CSafeLoader)
            configs = [
                model['Config']
                for model in (listed if isinstance(listed, list) else listed['Models'])
                if TASKS & tasks_of(model) and (folder / model.get('Config', '-')).is_file()
            ]
            if configs:
                chosen = min(
                    configs,
                    key=lambda name: (
                        'r50' not in name,
                        'r50_fpn' not in name,
                        'fast-rcnn' in name,
                    ),
                )
                yield toolbox, metafile.parent.name, f'{toolbox}::{chosen.partition("/")[2]}'


def tasks_of(model):
    results = model.get('Results') or []
    return {result.get('Task') for result in ([results] if isinstance(results, dict) else results)}


def reason(error):
    return str(error).strip().partition('\n')[0].partition(' Install a')[0][:150].replace('|', '/')


def train_at_any_size(config, *sides):
    """A head may pick more points than a small image has, or pool over a fixed, large window."""
    for side in (*sides, LARGEST_SIDE):
        try:
            return train_on_two_ranks(config, side)
        except RankFailed as error:
            about_size = re.match('RuntimeError|ValueError', str(error))
            if side == LARGEST_SIDE or not about_size or DDP_REFUSAL in str(error):
                raise


def attempt(config, backbone):
    """The outcome, and what explains it."""
    side = next(t.recipe.trial_size for t in all_tasks() if config.startswith(f'{t.toolbox}::'))
    with tempfile.TemporaryDirectory() as folder, quiet():
        out = f'{folder}/swapped.py'
        try:
            rdnet_mm(['swap', config, '--backbone', backbone, '--out', out])
        except SystemExit as refusal:
            outcome, why = 'refused', reason(str(refusal).partition('.py: ')[2])
        else:
            try:
                train_at_any_size(out, side // 2 // 32 * 32, side)
                return 'works', ''
            except Exception as error:
                outcome, why = 'BROKEN', reason(error)
        try:
            original = without_downloads(load_config(config))
            init_default_scope(original.default_scope)
            backbone = next(n['backbone'] for n in nodes(original.model) if 'backbone' in n)
            side = backbone.get('img_size', side)  # a ViT takes one size
            side = side if isinstance(side, int) else side[0]
            strides = {o.stride for o in probe(build_model(backbone), 3, side)}
            if len(strides) > 1 or outcome != 'refused':
                train_at_any_size(config, side)
        except Exception as error:
            if 'tokens' not in str(error):
                return 'original does not run here', reason(error) or type(error).__name__
            strides = ()
        if outcome == 'refused' and len(strides) < 2:
            return 'refused: single-scale backbone', why
        return outcome, why


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('names', nargs='*', metavar='FAMILY', help='default: all')
    names = parser.parse_args().names
    load_plugin()
    print('| Toolbox | Family | Backbone | Outcome | Reason |\n' + '|---' * 5 + '|')
    tally = Counter()
    for toolbox, family, config in families():
        if family in names or not names:
            for backbone in ['rdnet_t'] + ['lcfnet_s'] * (family in WITH_LCFNET):
                outcome, why = attempt(config, backbone)
                gc.collect()  # each model is in a reference cycle, and they add up to gigabytes
                tally[outcome] += backbone == 'rdnet_t' or outcome != 'works'
                print(f'| {toolbox} | {family} | {backbone} | {outcome} | {why} |', flush=True)
    share = tally['works'] / max(tally['works'] + tally['refused'] + tally['BROKEN'], 1)
    print(f'\n{dict(tally)}: {share:.0%} of the families in scope work')
    sys.exit(bool(tally['BROKEN']) or share < 0.9)


if __name__ == '__main__':
    main()
