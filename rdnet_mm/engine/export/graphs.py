"""Trace a model, write its graph, and keep the file only if it agrees with PyTorch."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from torch import Tensor, nn

from rdnet_mm.compat.noise import quiet
from rdnet_mm.engine.build import model_of, with_stock_parts
from rdnet_mm.errors import UserError
from rdnet_mm.outputs import write_whole
from rdnet_mm.tasks import task_of
from rdnet_mm.tasks.export import Graph, Mismatch
from rdnet_mm.weights.files import METADATA_KEY

#: How far an export may differ from PyTorch, as a fraction of the largest output.
TOLERANCE = 1e-3
HALF_TOLERANCE = 2e-2


@dataclass(frozen=True)
class GraphOptions:
    #: The (height, width) to trace at. The graph takes any other size too, if the model can.
    shape: Sequence[int] | None = None
    half: bool = False
    #: End at the neck's feature maps.
    features: bool = False
    #: End at the backbone's feature maps.
    backbone_only: bool = False


def export_graph(
    cfg: Config, model: Any, metadata: dict[str, Any], out: Path, options: GraphOptions
) -> str:
    """Write `model`, which moves to the CPU, as an .onnx or .pt2 file. Returns a short report."""
    if torch.__version__ < '2.6':
        raise UserError(f'Exporting a graph needs torch 2.6 or later, not {torch.__version__}.')
    task = task_of(cfg)
    with quiet():  # building `model` has already given any warnings
        twin = model_of(with_stock_parts(cfg, but=task.exporter.fast_parts))
    twin.load_state_dict(model.state_dict())
    make: Callable[[Any], Graph] = task.exporter.graph
    obstacle = None
    if options.features or options.backbone_only:
        make = partial(Graph, neck=not options.backbone_only)
    elif obstacle := task.exporter.obstacle(twin, out.suffix):
        make = Graph
    graph, reference = make(twin).eval().requires_grad_(False), make(model.cpu()).eval()
    graph.prepare()

    height, width = options.shape or task.input_shape(cfg)
    shape = input_channels(model), height, width
    attempt = partial(_export, graph, reference, metadata, out, shape, options.half)
    notes, any_size = [obstacle] if obstacle else [], True
    try:
        error = attempt(any_size)
    except UserError:
        any_size = False  # tracing fails in many ways, and a fixed size avoids most
        error = attempt(any_size)
        notes.append('This model exports only at a fixed size. You can choose it with --shape.')
    if any_size and out.suffix == '.pt2':
        notes.append('torch refuses an image so small that a feature map is one pixel across.')
    takes = 'any batch' if graph.batched else 'one image'
    size = 'any size' if any_size else f'size {height}×{width}'
    gives = ' and '.join(', '.join(graph.outputs).rsplit(', ', 1)) or 'feature maps'
    report = f'It takes {takes} at {size}, and gives {gives}. It matches PyTorch to {error:.1e}.'
    return '\n'.join([report, *notes])


def input_channels(model: Any) -> int:
    """The number of bands that the backbone's first conv takes."""
    convs = (layer for layer in model.backbone.modules() if isinstance(layer, nn.Conv2d))
    return next((conv.in_channels for conv in convs), 3)


def _export(
    graph: Graph,
    reference: Graph,
    metadata: dict[str, Any],
    out: Path,
    shape: Sequence[int],
    half: bool,
    any_size: bool,
) -> float:
    """One attempt. Returns the file's error, and raises `UserError` if it was not kept."""
    noise = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    axes = {0: 'batch'} if graph.batched else {}
    axes |= {2: 'height', 3: 'width'} if any_size else {}
    metadata = metadata | {'shape': list(shape), 'dynamic_size': any_size, 'half': half}
    if graph.pads:
        metadata['preprocessing'] = metadata['preprocessing'] | {'pad_to_multiple_of': 1}
    trials = [noise(size) for size in _trial_shapes(shape, graph.batched, any_size)]
    errors = []

    def write(path: Path) -> None:
        try:
            with quiet(), torch.no_grad():
                example = noise(2 if graph.batched else 1, *shape)
                _save(graph, example, axes, metadata, path, out.suffix)
                tolerance = HALF_TOLERANCE if half else TOLERANCE
                errors.append(reference.check(path, out.suffix, trials, tolerance))
        except Mismatch as mismatch:
            advice = ' Its values may not fit in float16, so try without --half.' * half
            raise UserError(f'{mismatch} It was not kept.{advice}') from mismatch
        except (UserError, OSError):
            raise
        except Exception as failure:
            reason = str(failure).strip().partition('\n')[0]
            raise UserError(f'This model cannot be exported: {reason}') from failure

    write_whole(out, write)
    return errors[0]


def _trial_shapes(shape: Sequence[int], batched: bool, any_size: bool) -> list[Sequence[int]]:
    """The traced size, another batch size, and sizes that strides and pooling do not divide."""
    (channels, height, width), batch = shape, 3 if batched else 1
    if not any_size:
        return [(1, *shape), (batch, *shape)]
    smaller = max(height // 2, 64) + 1, max(width // 3, 64)
    return [(1, *shape), (1, channels, height + 37, width + 70), (batch, channels, *smaller)]


def _save(
    graph: Graph,
    images: Tensor,
    axes: dict[int, str],
    metadata: dict[str, Any],
    path: Path,
    suffix: str,
) -> None:
    inputs = images, *(torch.tensor(float(value)) for value in graph.constants.values())
    free = torch.export.ShapesCollection()
    free[images] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
    program = torch.export.export(graph, inputs, dynamic_shapes=free, strict=False)
    maps = [f'features{i}' for i in range(len(program.graph_signature.user_outputs))]
    outputs = list(graph.outputs or maps)
    text = json.dumps(metadata | {'outputs': outputs})
    if suffix == '.onnx':
        from rdnet_mm.engine.export.onnx_file import as_onnx  # it needs the `onnx` extra

        path.write_bytes(as_onnx(program, graph, axes, outputs, text, metadata['half']))
    else:
        with path.open('wb') as file:
            torch.export.save(program, file, extra_files={METADATA_KEY: text})
