import argparse
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.runner import CheckpointLoader

from rdnet_mm.errors import UserError
from rdnet_mm.weights.files import as_safetensors, read_checkpoint

pytestmark = pytest.mark.stack


class MakesAFile:
    def __reduce__(self):
        return Path.touch, (Path('ran'),)


@pytest.mark.parametrize(
    'save',
    [
        torch.save,
        lambda value, path: torch.save(value, path, _use_new_zipfile_serialization=False),
        lambda value, path: Path(path).write_bytes(pickle.dumps(value)),
    ],
)
def test_a_pickled_callable_is_refused_not_run(save):
    save({'weight': MakesAFile()}, 'w.pth')
    with pytest.raises(UserError, match='could run code'):
        read_checkpoint('w.pth')
    assert not Path('ran').exists()


@pytest.mark.filterwarnings('ignore:.*torch.jit')
def test_torchscript_is_refused():
    torch.jit.script(torch.nn.Linear(1, 1)).save('w.pth')
    with pytest.raises(UserError, match='TorchScript'):
        read_checkpoint('w.pth')


def test_the_usual_extras_are_read():
    extras = dict(palette=np.eye(3, dtype=np.uint8), best=np.float64(0.5), empty=np.zeros(0))
    torch.save(dict(extras, args=argparse.Namespace(lr=1), version=torch.__version__), 'w.pth')
    read = read_checkpoint('w.pth')
    np.testing.assert_equal({key: read[key] for key in extras}, extras)


@pytest.mark.parametrize('name', ['w.pth', 'w.safetensors'])
@pytest.mark.parametrize('keep', [0, 20, -50])
def test_a_damaged_file_is_named(name, keep):
    torch.save({'weight': torch.ones(100)}, name)
    Path(name).write_bytes(Path(name).read_bytes()[:keep])
    with pytest.raises(UserError, match=f'Cannot read {name}|{name} is damaged'):
        read_checkpoint(name)


def test_what_weights_only_reads_is_read():
    tagged, parameter = torch.arange(3.0), torch.nn.Parameter(torch.ones(2))
    tagged.note = parameter.note = 'an attribute'
    kinds = [torch.uint16, torch.float8_e4m3fn] if torch.__version__ >= '2.6' else [torch.bfloat16]
    tensors = [torch.tensor([1, 2, 8]).to(kind) for kind in kinds]
    tensors += [tagged, parameter, torch.eye(2).to_sparse()]
    plain = dict(dtype=torch.float16, number=1j, buffer=bytearray(b'ab'))
    torch.save(dict(plain, tensors=tensors), 'w.pth')
    read = read_checkpoint('w.pth')
    for got, saved in zip(read.pop('tensors'), tensors, strict=True):
        assert got.dtype == saved.dtype and got.to_dense().tolist() == saved.to_dense().tolist()
    assert read == plain


def alter(path):
    """Flip one bit in the middle of the file, which is inside a tensor."""
    data = bytearray(Path(path).read_bytes())
    data[len(data) // 2] ^= 1
    Path(path).write_bytes(data)


@pytest.mark.parametrize('source', ['w.pth', 'w.safetensors', 'URL/w.pth', 'torchvision://w'])
def test_altered_bytes_are_refused_by_every_loader(server, monkeypatch, source):
    monkeypatch.chdir(server.folder)
    urls = dict(w=f'{server.url}/w.pth')
    monkeypatch.setattr('mmengine.runner.checkpoint.get_torchvision_models', lambda: urls)
    state = dict(weight=torch.randn(10_000), steps=torch.tensor(3))
    torch.save(dict(state_dict=state), 'w.pth')
    Path('w.safetensors').write_bytes(as_safetensors(state, dict(format_version=1)))
    source = source.replace('URL', server.url)
    torch.testing.assert_close(CheckpointLoader.load_checkpoint(source)['state_dict'], state)
    for file in server.folder.parent.rglob('*w.[ps]*[hs]'):  # the cached copy too
        alter(file)
    with pytest.raises(UserError, match='is damaged'):
        CheckpointLoader.load_checkpoint(source)


@pytest.mark.skipif(torch.__version__ < '2.6', reason='torch always writes checksums')
def test_a_file_saved_without_checksums_is_not_damaged():
    with torch.utils.serialization.config.patch({'save.compute_crc32': False}):
        torch.save(dict(weight=torch.ones(3)), 'w.pth')
    assert read_checkpoint('w.pth')['weight'].tolist() == [1, 1, 1]
