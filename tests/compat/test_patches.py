"""Each fault, shown in a process without its patch, and gone with it."""

import os
from importlib.metadata import distributions
from pathlib import Path

import pytest
import torch
from mmengine.logging import HistoryBuffer
from mmengine.runner import CheckpointLoader
from safetensors.torch import save_file

from tests.helpers import MMCV_IS_COMPILED, python

pytestmark = pytest.mark.stack
lite_only = pytest.mark.skipif(MMCV_IS_COMPILED, reason='needs mmcv-lite')


@lite_only
def test_the_toolboxes_do_not_import_without_the_ops():
    assert 'mmcv._ext' in python('import mmdet.models', check=False)


def test_mmengine_still_knows_whether_the_ops_are_compiled():
    from mmcv.ops import get_compiler_version
    from mmengine.utils.dl_utils import mmcv_full_available

    assert mmcv_full_available() == MMCV_IS_COMPILED and isinstance(get_compiler_version(), str)


def test_stock_checkpoints_load():
    history = HistoryBuffer([1.0, 3.0], [1, 1])
    hub = dict(log_scalars=dict(loss=history))
    torch.save(dict(meta=dict(config='1/0'), message_hub=hub), 'w.pth')
    loaded = CheckpointLoader.load_checkpoint('w.pth')
    assert loaded['message_hub']['log_scalars']['loss'].mean() == 2
    if torch.__version__ >= '2.6':
        assert 'config' not in loaded['meta']
        stock = 'from mmengine.runner import CheckpointLoader as c; c.load_checkpoint("w.pth")'
        assert 'Weights only load failed' in python(stock, check=False)


def test_safetensors_load_from_a_path_and_a_url(server):
    save_file(dict(weight=torch.ones(2)), server.folder / 'w.safetensors')
    for source in server.folder, server.url:
        assert CheckpointLoader.load_checkpoint(f'{source}/w.safetensors')['weight'].sum() == 2


SPAWN = """
import multiprocessing, sys
if __name__ == '__main__':
    from rdnet_mm.compat import mmcv_ops, patch_all
    (patch_all if sys.argv[1] == 'patched' else mmcv_ops.patch)()
    from mmdet.datasets import CocoDataset
    child = multiprocessing.get_context('spawn').Process(target=repr, args=(CocoDataset,))
    child.start()
    child.join()
    sys.exit(child.exitcode)
"""


@lite_only
@pytest.mark.slow
def test_spawned_workers_are_patched_first():
    Path('spawn.py').write_text(SPAWN)
    run = (
        'import runpy, sys; sys.argv[1:] = [{!r}]; runpy.run_path("spawn.py", run_name="__main__")'
    )
    assert 'mmcv._ext' in python(run.format('ops only'), check=False)
    python(run.format('patched'))


@pytest.mark.skipif('TRANSFORMERS_5' not in os.environ, reason='needs a folder with transformers 5')
def test_the_toolboxes_import_beside_transformers_5():
    folder = os.environ['TRANSFORMERS_5']
    (found,) = distributions(name='transformers', path=[folder])
    assert int(found.version.partition('.')[0]) >= 5
    assert 'multimodal' in python('import mmpretrain.models', check=False, PYTHONPATH=folder)
    python('import rdnet_mm.plugin, mmpretrain.models, mmdet.models', PYTHONPATH=folder)


def without(module):
    """`rdnet-mm train`, where `module` cannot be imported."""
    code = f'import sys; sys.modules[{module!r}] = None\nfrom rdnet_mm.cli import main\n'
    output = python(code + 'main(["train", "upernet_rdnet_t_ade20k"])', check=False)
    assert 'Traceback' not in output
    return output


def test_a_missing_stack_names_the_extra():
    assert 'pip install ".[mm]"' in without('mmengine')


def test_an_opencv_that_does_not_import_gets_the_headless_command():
    assert 'opencv-python-headless' in without('cv2')


def test_the_networks_and_their_weights_need_no_mm_package():
    block = 'import sys; sys.modules.update(mmengine=None, mmcv=None, timm=None)\n'
    use = 'import rdnet_mm.weights, rdnet_mm.nn as nn; print(nn.RDNet().out_channels)'
    assert '(1040,)' in python(block + use)
