"""Turn a traced graph into an ONNX file."""

from collections.abc import Sequence
from typing import Any

import onnx
import torch
from onnxscript import opset18 as op
from onnxscript.function_libs.torch_lib.ops.nn import aten_gelu
from onnxscript.function_libs.torch_lib.tensor_typing import TFloat

from rdnet_mm.engine.export.half import convert_to_half
from rdnet_mm.errors import UserError
from rdnet_mm.tasks.export import Graph
from rdnet_mm.weights.files import METADATA_KEY

OPSET = 18


def as_onnx(
    program: Any,
    graph: Graph,
    axes: dict[int, str],
    outputs: Sequence[str],
    metadata: str,
    half: bool,
) -> bytes:
    """The file for a `program` traced from `graph`. `axes` names the free axes of the input."""
    exported: Any = torch.onnx.export(
        program,
        dynamo=True,
        opset_version=OPSET,
        verbose=False,
        input_names=['images', *graph.constants],
        output_names=[*outputs, *graph.probes],
        custom_translation_table={torch.ops.aten.gelu.default: _gelu, **graph.translations},
    )
    dimensions = exported.model.graph.inputs[0].shape
    exported.rename_axes({dimensions[axis]: name for axis, name in axes.items()})
    model = exported.model_proto
    if custom := {node.op_type for node in model.graph.node if node.domain not in ('', 'ai.onnx')}:
        raise UserError(f'The graph needs operators that are not standard: {", ".join(custom)}.')
    if half:
        convert_to_half(model)
    del model.graph.input[1:], model.graph.output[len(outputs) :]
    for name, value in graph.constants.items():
        model.graph.initializer.append(
            onnx.helper.make_tensor(name, onnx.TensorProto.FLOAT, [], [value])
        )
    for node in model.graph.node:  # these hold stack traces, with the paths of this machine
        del node.metadata_props[:]
    onnx.helper.set_model_props(model, {METADATA_KEY: metadata})
    return model.SerializeToString()


def _gelu(x: TFloat, approximate: str = 'none') -> TFloat:
    """GELU with its factors in an order that onnxruntime fuses, which torch's order is not."""
    if approximate != 'none':
        return aten_gelu(x, approximate)
    root_two, one, half = (op.Constant(value_float=value) for value in (2**0.5, 1.0, 0.5))
    return op.Mul(op.Mul(x, op.Add(op.Erf(op.Div(x, root_two)), one)), half)
