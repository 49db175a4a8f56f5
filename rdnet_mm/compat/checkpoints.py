"""mmengine cannot read `hf://` or safetensors, nor its own checkpoints since torch 2.6."""

from typing import Any

import torch
from mmengine.logging import HistoryBuffer
from mmengine.runner import CheckpointLoader

from rdnet_mm.weights.files import Record, read_checkpoint


def mend() -> None:
    # mmengine tries these patterns in reverse alphabetical order.
    patterns = ['hf://', r'.*\.safetensors$', r'https?://.*\.safetensors$']
    if torch.__version__ >= '2.6':  # `torch.load` now defaults to `weights_only`
        patterns += ['', 'http://', 'https://']
    CheckpointLoader.register_scheme(patterns, load_from_rdnet_mm, force=True)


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
