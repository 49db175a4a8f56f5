"""Run a file that `rdnet-mm export` wrote."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rdnet_mm.weights.files import METADATA_KEY


def load_exported(
    path: Path, suffix: str
) -> tuple[Callable[[Tensor], Sequence[Tensor]], dict[str, Any]]:
    """A function from normalised images to the outputs, on the CPU, and the file's metadata."""
    if suffix == '.pt2':
        extra = {METADATA_KEY: ''}
        with path.open('rb') as file:
            module = torch.export.load(file, extra_files=extra).module()
        return torch.no_grad()(module), json.loads(extra[METADATA_KEY] or '{}')

    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    session = onnxruntime.InferenceSession(str(path), options, ['CPUExecutionProvider'])
    name = session.get_inputs()[0].name

    def run(images: Tensor) -> list[Tensor]:
        return list(map(torch.from_numpy, session.run(None, {name: images.numpy()})))

    return run, json.loads(session.get_modelmeta().custom_metadata_map.get(METADATA_KEY, '{}'))
