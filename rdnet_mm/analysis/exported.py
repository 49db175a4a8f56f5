"""Run a file that `rdnet-mm export` wrote."""

import json
from collections.abc import Callable, Sequence
from functools import partial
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

    session = onnx_session(str(path))
    text = session.get_modelmeta().custom_metadata_map.get(METADATA_KEY, '{}')
    return partial(run_session, session), json.loads(text)


def load_probed(
    path: Path, constant: str, probes: Sequence[str]
) -> Callable[[Tensor, float], Sequence[Tensor]]:
    """Open up an ONNX file for a check.

    Returns:
        A function from images, and a number to use for the scalar `constant`, to the outputs and
        then the inner values that `probes` names.
    """
    import onnx

    model = onnx.load_from_string(path.read_bytes())
    graph = model.graph
    graph.input.append(onnx.helper.make_tensor_value_info(constant, onnx.TensorProto.FLOAT, []))
    graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, probes))
    session = onnx_session(model.SerializeToString())

    def run(images: Tensor, value: float) -> list[Tensor]:
        return run_session(session, images, **{constant: torch.tensor(float(value))})

    return run


def run_session(session: Any, images: Tensor, **constants: Tensor) -> list[Tensor]:
    feeds = {session.get_inputs()[0].name: images, **constants}
    outputs = session.run(None, {name: value.numpy() for name, value in feeds.items()})
    return list(map(torch.from_numpy, outputs))


def onnx_session(model: str | bytes) -> Any:
    """onnxruntime on the CPU, with as many threads as torch."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    return onnxruntime.InferenceSession(model, options, ['CPUExecutionProvider'])
