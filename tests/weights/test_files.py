import argparse
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from rdnet_mm.errors import UserError
from rdnet_mm.weights.files import read_checkpoint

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
    with pytest.raises(UserError, match=f'Cannot read {name}'):
        read_checkpoint(name)
