"""mmengine cannot read `hf://` or safetensors, nor its own checkpoints since torch 2.6.

It also loads a corrupted file without checking its checksums.
"""

from typing import Any

import mmengine.runner.checkpoint
import torch
from mmengine.logging import HistoryBuffer
from mmengine.runner import CheckpointLoader

from rdnet_mm.weights.files import Record, has_checksums, read_checkpoint, verify
from rdnet_mm.weights.sources import fetch


def patch() -> None:
    # mmengine tries these patterns in reverse alphabetical order.
    patterns = ['hf://', r'.*\.safetensors$', r'https?://.*\.safetensors$']
    CheckpointLoader.register_scheme(patterns, load_from_rdnet_mm, force=True)
    # Before 2.6, `torch.load` rebuilds any object, and programs that import us may rely on that.
    load = load_from_rdnet_mm if torch.__version__ >= '2.6' else load_from_verified
    CheckpointLoader.register_scheme(['', 'http://', 'https://'], load, force=True)
    # torchvision://, open-mmlab:// and mmcls:// look up a URL, and then call this.
    mmengine.runner.checkpoint.load_from_http = lambda url, map_location=None, **_: load(
        url, map_location
    )


def load_from_verified(filename: str, map_location: Any = None) -> dict[str, Any]:
    if has_checksums(path := fetch(filename)):
        verify(path)
    return torch.load(path, map_location)


def load_from_rdnet_mm(filename: str, map_location: Any = None) -> dict[str, Any]:
    """Read a checkpoint for mmengine, which moves the tensors as it loads them into a model."""
    checkpoint = read_checkpoint(filename)
    # `Runner.resume` would execute this text, which mmcv 1.x stored.
    checkpoint.get('meta', {}).pop('config', None)
    scalars = checkpoint.get('message_hub', {}).get('log_scalars', {})
    for name, history in scalars.items():
        if isinstance(history, Record):
            fields = vars(history)
            scalars[name] = HistoryBuffer(fields['_log_history'], fields['_count_history'])
    return checkpoint
