"""State dicts in other projects' layouts, made from timm's RDNet."""

import re

import timm

from tests.helpers import randomise

LAYOUTS = ('timm', 'features_only', 'authors', 'authors_mmseg', 'ddp')


def timm_rdnet(**options):
    """timm's twin of `TINY`."""
    return randomise(
        timm.create_model(
            'rdnet_tiny',
            num_init_features=24,
            growth_rates=[12, 16, 24, 32],
            num_blocks_list=[2, 2, 2, 1],
            is_downsample_block=(None, True, True, True),
            block_type=['Block', 'Block', 'BlockESE', 'BlockESE'],
            **options,
        )
    ).eval()


def in_layout(state, layout):
    """Rename the state dict of a timm classifier."""
    renames = {
        'timm': [],
        'ddp': [('^', 'module.')],
        'features_only': [(r'^(stem|dense_stages)\.', r'\1_')],
        'authors': [(r'^stem\.', 'stem.stem.')],
        'authors_mmseg': [
            (r'^stem\.', 'stem.stem.'),
            (r'^dense_stages\.', 'dense_stages_'),
            ('^', 'backbone.timm_model.'),
        ],
    }[layout]
    if layout in ('features_only', 'authors_mmseg'):
        state = {key: value for key, value in state.items() if not key.startswith('head.')}
    for pattern, replacement in renames:
        state = {re.sub(pattern, replacement, key): value for key, value in state.items()}
    return dict(state)
