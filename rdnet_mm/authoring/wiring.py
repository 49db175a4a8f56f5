"""Connect a new backbone to the necks and heads that the old one fed."""

import re
from collections.abc import Iterator, MutableMapping, Sequence
from math import log2
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rdnet_mm.cfg.walk import nodes
from rdnet_mm.engine.build import build_model
from rdnet_mm.errors import UserError
from rdnet_mm.nn.backbone import stage_strides
from rdnet_mm.nn.graph import leaves, operations

Node = MutableMapping[str, Any]


class Output(NamedTuple):
    """One of a backbone's outputs. A pooled vector has no stride."""

    channels: int
    stride: int | None
    #: The number of operations that lead to it.
    depth: int


def probe(backbone: Any, in_channels: int, side: int) -> list[Output]:
    """Run `backbone` and describe its outputs. It runs in train mode, where some return more."""
    backbone.train()
    results = backbone(torch.zeros(2, in_channels, side, side, requires_grad=True))
    results = [results] if isinstance(results, Tensor) else results
    if not all(isinstance(x, Tensor) and x.ndim in (2, 4) for x in results):
        raise UserError('its backbone returns tokens, not feature maps.')
    strides = [2 ** round(log2(side / x.shape[2])) if x.ndim == 4 else None for x in results]
    pairs = zip(results, strides, strict=True)
    return [Output(x.shape[1], stride, len(operations(x))) for x, stride in pairs]


def match_stages(outputs: Sequence[Output], used: Sequence[int]) -> tuple[int, dict[int, int]]:
    """The new backbone's `output_stride`, and its stage for each old output that is `used`.

    The deepest output always becomes the last stage, so that the heads get the deepest features.
    """
    strides = [output.stride or 32 for output in outputs]
    order = sorted(used, key=lambda i: i if strides == sorted(strides) else outputs[i].depth)
    last = strides[order[-1]]
    if last not in (8, 16, 32) or any(strides[i] not in (4, 8, 16, 32) for i in used):
        raise UserError(
            f'it reads features at strides {[strides[i] for i in order]}, shallowest first. '
            'The new backbone starts at stride 4 and ends at 8, 16 or 32.'
        )
    ours, stages, below = stage_strides(last), {}, 4
    for i in reversed(order):
        # Take the stage with the nearest stride. Among equals, take the deepest that is still free.
        stages[i] = min(range(4), key=lambda s: (abs(ours[s] - strides[i]), s >= below, -s))
        below = min(below, stages[i])
    return last, stages


def heads(model: Node) -> list[Node]:
    """The parts that read the neck's outputs, or the backbone's if there is no neck."""
    parts = (value for key, value in model.items() if key.endswith('head') and value)
    return [node for part in parts for node in (part if isinstance(part, list) else [part])]


def readers(parts: Sequence[Node]) -> Iterator[Node]:
    """`parts`, and the heads inside them that pick their own inputs."""
    for part in parts:
        yield part
        yield from (node for node in list(nodes(part))[1:] if 'in_index' in node)


def indices_read(node: Node, count: int) -> list[int] | None:
    """Which of `count` outputs a head's `in_index` picks, or None if it has no `in_index`."""
    index = node.get('in_index')
    if index is None:
        return None
    return [i % count for i in ([index] if isinstance(index, int) else index)]


def rewire(node: Node, old: Sequence[int], new: Sequence[int]) -> None:
    """Change the input channels of `node`, which read outputs of `old` channels, to `new`."""
    picked = indices_read(node, len(old))
    for key, value in list(node.items()):
        if not re.search(r'in_channels?$', key):
            continue
        values = [value] if isinstance(value, int) else list(value)
        # If `in_index` does not explain the values, look for consecutive outputs that have them.
        guesses = [picked, *_consecutive(len(old), len(values))]
        fits = (g for g in guesses if g and [old[i] for i in g] == values)
        if (indices := next(fits, None)) is None:
            continue
        changed = [new[i] for i in indices]
        node[key] = changed[0] if isinstance(value, int) else type(value)(changed)
        if node.get('num_convs') == 0:  # with no conv of its own, a head classifies its input
            node['channels'] = sum(changed)
        passed_on = node.get('out_channels')
        if isinstance(passed_on, list | tuple) and list(passed_on[: len(values)]) == values:
            node['out_channels'] = [*changed, *passed_on[len(values) :]]


def _consecutive(count: int, length: int) -> Iterator[list[int]]:
    """Each run of `length` indices below `count`, forward and reversed, deepest run first."""
    for start in range(count - length, -1, -1):
        run = list(range(start, start + length))
        yield from (run, run[::-1])


def probe_neck(
    cfg: Node, channels: Sequence[int], strides: Sequence[int | None], side: int
) -> tuple[list[int], list[int]]:
    """Run a neck. Returns its output channels, and the indices of the inputs that it reads."""
    inputs = [
        torch.zeros(2, c, side // stride, side // stride) if stride else torch.zeros(2, c)
        for c, stride in zip(channels, strides, strict=True)
    ]
    # A neck may work in place, which a leaf of the graph does not allow.
    results = build_model(cfg)(tuple(x.requires_grad_().clone() for x in inputs))
    results = [results] if isinstance(results, Tensor) else results
    read = leaves(*results)
    return [x.shape[1] for x in results], [i for i, x in enumerate(inputs) if x in read]
