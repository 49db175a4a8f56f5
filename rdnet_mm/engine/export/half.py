"""Convert an ONNX graph to mixed precision, by the rule that autocast follows.

Convs and matrix products, which hold nearly all the weights and the work, run in float16. Other
arithmetic stays in float32: in float16 a norm's squares overflow above 256, a layer scale of 1e-6
is subnormal, and a coordinate above 1024 has no fraction. The inputs and outputs stay float32 too.
"""

from typing import Any

import onnx
from onnx import TensorProto, helper, numpy_helper
from onnxscript.optimizer import remove_unused_nodes

PRODUCTS = {'Conv', 'ConvTranspose', 'Gemm', 'MatMul'}
#: These only move or pick values, so it makes no difference whether a cast comes before or after.
EXACT = {'Concat', 'Gather', 'MaxPool', 'Relu', 'Reshape', 'Slice', 'Split', 'Transpose'}


def convert_to_half(model: Any) -> None:
    """Edit `model` in place. Every value keeps its name and type, if it is still needed.

    Each product and exact operator gets a float16 twin. Then all that nothing reads is dropped.
    """
    graph, nodes = model.graph, []
    weights = {weight.name: weight for weight in graph.initializer}
    twinned: set[str] = set()
    rounded: set[str] = set()  # the values that are computed in float16 only

    def twin_of(name: str) -> str:
        if name not in twinned:
            twinned.add(name)
            if name in weights:
                array = numpy_helper.to_array(weights[name]).astype('float16')
                graph.initializer.append(numpy_helper.from_array(array, _half(name)))
            else:
                nodes.append(
                    helper.make_node('Cast', [name], [_half(name)], to=TensorProto.FLOAT16)
                )
        return _half(name)

    for node in graph.node:
        if node.op_type not in PRODUCTS | EXACT or _has_indices(node):
            nodes.append(node)
            continue
        # The further inputs of an exact operator, apart from Concat, are shapes and indices.
        count = len(node.input) if node.op_type in {*PRODUCTS, 'Concat'} else 1
        data = [name for name in node.input[:count] if name]
        inputs = [*map(twin_of, data), *node.input[count:]]
        twin = helper.make_node(node.op_type, inputs, list(map(_half, node.output)))
        twin.attribute.extend(node.attribute)
        nodes.append(twin)
        twinned.update(node.output)
        if node.op_type in PRODUCTS or rounded.issuperset(data):
            rounded.update(node.output)
            for name in node.output:
                nodes.append(helper.make_node('Cast', [_half(name)], [name], to=TensorProto.FLOAT))
        else:
            nodes.append(node)
    del graph.node[:]
    graph.node.extend(nodes)
    remove_unused_nodes(model)


def _half(name: str) -> str:
    return f'{name}.half'


def _has_indices(node: onnx.NodeProto) -> bool:
    """Whether it is a MaxPool that also gives where its maxima are."""
    return node.op_type == 'MaxPool' and len(node.output) > 1
