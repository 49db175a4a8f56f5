"""Read checkpoint files, checking their checksums and running none of their code."""

import codecs
import hashlib
import json
import pickle
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import safetensors.torch
import torch

from rdnet_mm.errors import UserError
from rdnet_mm.weights.sources import fetch

#: Where an exported file's metadata holds our JSON.
METADATA_KEY = 'rdnet_mm'
_CHECKSUM_KEY = 'rdnet_mm_sha256'


class Record:
    """Holds the attributes of a pickled object whose own class is not rebuilt."""


class _Settings(dict):
    """Stands in for a pickled `ConfigDict`."""

    def __setstate__(self, state: object) -> None:
        """Ignore the pickled attributes. Only the items are needed."""


# What torch, NumPy, mmengine, mmcv 1.x and timm's training script put into a checkpoint.
# torch 2.1 cannot extend its own `weights_only` list, so this one serves every version.
_ALLOWED: dict[str, Any] = {
    '_codecs.encode': lambda text, encoding: codecs.encode(text, 'latin1'),
    'argparse.Namespace': Record,
    'builtins.bytearray': bytearray,
    'builtins.bytes': lambda: b'',
    'builtins.complex': complex,
    'builtins.getattr': lambda owner, name: None,  # HistoryBuffer pickles its own methods
    'builtins.set': set,
    'collections.Counter': Counter,
    'collections.OrderedDict': OrderedDict,
    'mmcv.utils.config.ConfigDict': _Settings,
    'mmengine.config.config.ConfigDict': _Settings,
    'mmengine.logging.history_buffer.HistoryBuffer': Record,
    'numpy.core.multiarray._reconstruct': lambda *_: np.empty(0),  # its state then fills it
    'numpy.core.multiarray.scalar': lambda dtype, data: np.frombuffer(data, dtype)[0],
    'numpy.dtype': np.dtype,
    'numpy.ndarray': Record,
    'torch.Size': torch.Size,
    'torch.Tensor': Record,
    # These two would set attributes on the tensor. Only its values are wanted.
    'torch._tensor._rebuild_from_type_v2': lambda rebuild, kind, args, state: rebuild(*args),
    'torch._utils._rebuild_parameter_with_state': lambda data, *_: data,
    'torch.device': torch.device,
    'torch.serialization._get_layout': torch.serialization._get_layout,
    'torch.storage.UntypedStorage': torch.UntypedStorage,
    'torch.torch_version.TorchVersion': str,
    **{
        f'torch._utils._rebuild_{kind}': getattr(torch._utils, f'_rebuild_{kind}')
        for kind in ('parameter', 'qtensor', 'sparse_tensor', 'tensor', 'tensor_v2', 'tensor_v3')
        if hasattr(torch._utils, f'_rebuild_{kind}')  # torch 2.1 lacks the last
    },
    **{str(x): x for x in vars(torch).values() if type(x) in (torch.dtype, torch.qscheme)},
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        key = f'{module}.{name}'.replace('__builtin__', 'builtins').replace('._core.', '.core.')
        if key not in _ALLOWED:
            raise pickle.UnpicklingError(
                f'it holds a pickled {key}, and loading that could run code. '
                'If you trust the file, load it yourself and save only its state dict'
            )
        return _ALLOWED[key]


_PICKLE = SimpleNamespace(__name__=__name__, Unpickler=_Unpickler)
_PICKLE.load = lambda file, **options: _Unpickler(file, **options).load()


def read_checkpoint(source: str | Path) -> dict[str, Any]:
    """Read a .safetensors or torch file onto the CPU. `source` is as for `fetch`."""
    path = fetch(source)
    try:
        if path.suffix == '.safetensors':
            return _read_safetensors(path)
        if has_checksums(path):
            verify(path)
            _refuse_torchscript(path)
        checkpoint = torch.load(path, 'cpu', pickle_module=_PICKLE, weights_only=False)
    except UserError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        reason = str(error).rstrip('.') or 'it ends too early'
        raise UserError(f'Cannot read {path} as a checkpoint: {reason}.') from error
    if not isinstance(checkpoint, dict):
        raise UserError(f'{source} holds a {type(checkpoint).__name__}, not a state dict.')
    return checkpoint


def _read_safetensors(path: Path) -> dict[str, Any]:
    """Return a state dict, or `{'state_dict', 'meta'}` for a file from `rdnet-mm export`."""
    state = safetensors.torch.load_file(path)
    with safetensors.safe_open(path, 'pt') as file:
        metadata = file.metadata() or {}
    ours, expected = metadata.get(METADATA_KEY, ''), metadata.get(_CHECKSUM_KEY)
    if expected and expected != _checksum(state, ours):
        raise UserError(f'{path} is damaged: its contents do not match their checksum.')
    return {'state_dict': state, 'meta': json.loads(ours)} if ours else state


def as_safetensors(state: Mapping[str, torch.Tensor], meta: Mapping[str, Any]) -> bytes:
    """Serialise for `read_checkpoint`. safetensors has no checksum, so the metadata holds one."""
    tensors = {key: value.cpu().contiguous().clone() for key, value in state.items()}
    ours = json.dumps(meta)
    metadata = {METADATA_KEY: ours, _CHECKSUM_KEY: _checksum(tensors, ours), 'format': 'pt'}
    return safetensors.torch.save(tensors, metadata)


def _checksum(state: Mapping[str, torch.Tensor], meta: str) -> str:
    digest = hashlib.sha256(meta.encode())
    for key in sorted(state):
        digest.update(key.encode())
        digest.update(state[key].flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def read_meta(path: Path) -> dict[str, Any]:
    """A torch checkpoint's `meta`, without reading its tensors."""
    try:
        with zipfile.ZipFile(path) as archive:
            name = next(name for name in archive.namelist() if name.endswith('/data.pkl'))
            with archive.open(name) as file:
                return _TensorlessUnpickler(file).load()['meta']
    except Exception as error:
        raise UserError(f'Cannot read {path} as a checkpoint: {error}.') from error


class _TensorlessUnpickler(_Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition('.')[0] == 'torch':
            return lambda *_: None
        return super().find_class(module, name)

    def persistent_load(self, _: object) -> None:
        """Do not read tensor data."""


def verify(path: Path) -> None:
    """Check a torch file against its checksums, which `torch.load` does not do."""
    try:
        with zipfile.ZipFile(path) as archive:
            # torch can be told to leave the checksums out, and then writes zeros.
            if any(entry.CRC for entry in archive.infolist()) and archive.testzip() is not None:
                raise zipfile.BadZipFile('its contents do not match their checksum')
    except Exception as error:
        raise UserError(f'{path} is damaged: {error}.') from error


def has_checksums(path: Path) -> bool:
    """Whether a torch file is a zip archive, as they have been since torch 1.6."""
    with path.open('rb') as file:
        return file.read(4) == b'PK\x03\x04'


def _refuse_torchscript(path: Path) -> None:
    """`torch.load` hands such an archive to the TorchScript interpreter, past any unpickler."""
    with zipfile.ZipFile(path) as archive:
        if any(name.endswith('/constants.pkl') for name in archive.namelist()):
            raise pickle.UnpicklingError('it is a TorchScript program. Save its state dict instead')
