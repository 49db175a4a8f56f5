"""A written config means the same on any machine, and under any later release."""

from pathlib import Path

import pytest

from rdnet_mm.cfg.read import read_config
from rdnet_mm.cfg.walk import nodes, plain
from rdnet_mm.cfg.write import portable_bases, write_config

pytestmark = pytest.mark.stack


def settings(cfg):
    found = plain({key: value for key, value in cfg.items() if not callable(value)})
    for node in nodes(found):
        node.pop('_scope_', None)
    return found


@pytest.mark.parametrize('name', ['rdnet_t_in1k', 'rdnet_t_cifar10', 'mask_rcnn_rdnet_t_1x_coco'])
def test_a_shipped_config_is_spelled_out_over_stock_bases(name):
    cfg, out = read_config(name), Path('new.py')
    bases = portable_bases(name, cfg, out)
    assert bases and all('::' in base for base in bases)
    write_config(out, 'A copy.', bases, cfg, prove=lambda _: None)
    assert settings(read_config('new.py')) == settings(cfg)
