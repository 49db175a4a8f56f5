"""Write a trained model as ONNX, as a `torch.export` program, or as slim weights."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from torch import Tensor, nn

from rdnet_mm import __version__
from rdnet_mm.analysis.exported import load_exported
from rdnet_mm.cfg.walk import plain, type_name
from rdnet_mm.compat.noise import quiet
from rdnet_mm.engine.checkpoints.load import FORMAT
from rdnet_mm.engine.predictor import test_steps
from rdnet_mm.errors import UserError
from rdnet_mm.ops.pooling import adaptive_pool
from rdnet_mm.outputs import write_whole
from rdnet_mm.tasks import task_of
from rdnet_mm.tasks.base import Task
from rdnet_mm.weights.backbones import layout_of
from rdnet_mm.weights.files import METADATA_KEY, as_safetensors
from rdnet_mm.weights.layouts import split_backbone, timm_key

OPSET = 18
#: How far an export may differ from PyTorch, as a fraction of the largest output.
TOLERANCE = 1e-3


def describe(cfg: Config, model: Any) -> dict[str, Any]:
    """The metadata of an exported file: how to prepare an image, and what the classes are."""
    settings = cfg.model.get('data_preprocessor') or cfg.get('data_preprocessor') or {}
    steps = test_steps(cfg)
    swaps = [step for step in steps if type_name(step) == 'SwapRedAndBlue']
    to_rgb = (len(swaps) + any(map(settings.get, ('bgr_to_rgb', 'to_rgb')))) % 2
    resize = [
        {key: value for key, value in step.items() if key != '_scope_'} | {'type': type_name(step)}
        for step in steps[1:-1]
        if step not in swaps
    ]
    preprocessing = {
        'channel_order': 'RGB' if to_rgb else 'BGR',
        'mean': settings.get('mean'),
        'std': settings.get('std'),
        'resize': resize,
        'pad_to_multiple_of': settings.get('pad_size_divisor', 1),
        'window': cfg.model.get('test_cfg') if task_of(cfg).has_window else None,
    }
    versions = {'format_version': FORMAT, 'rdnet_mm_version': __version__}
    return plain({**versions, 'dataset_meta': model.dataset_meta, 'preprocessing': preprocessing})


def export_weights(model: Any, metadata: dict[str, Any], out: Path, for_timm: bool) -> None:
    state = _timm_state(model) if for_timm else model.state_dict()
    write_whole(out, lambda path: path.write_bytes(as_safetensors(state, metadata)))


def _timm_state(model: Any) -> dict[str, Tensor]:
    backbone = model.backbone
    if layout_of(backbone) != 'timm' or backbone.out_indices[-1] != 3:
        raise UserError('--layout timm is for an RDNet with all four stages.')
    own, rest = split_backbone(model.state_dict())
    state = {timm_key(key): value for key, value in own.items()}
    state = {key: value for key, value in state.items() if '_norms.' not in key}
    if 'head.norm.weight' in state:
        return state | {key: value for key, value in rest.items() if key.startswith('head.fc.')}
    # timm keeps this norm even with no classifier.
    ones = torch.ones(backbone.out_channels[-1])
    return state | {'head.norm.weight': ones, 'head.norm.bias': 0 * ones}


class Graph(nn.Module):
    """The part of a model that is exported: normalised images in, tensors out."""

    def __init__(self, model: Any, task: Task, backbone_only: bool) -> None:
        super().__init__()
        self.gives_features = backbone_only or task.exporter.head is None
        self.logits = task.exporter.logits
        necks = [] if backbone_only else [getattr(model, 'neck', None)]
        self.trunk = nn.Sequential(model.backbone, *filter(None, necks))
        if task.exporter.head and not backbone_only:
            self.head = getattr(model, task.exporter.head)
        for parent in list(self.modules()):
            for name, child in parent.named_children():
                if isinstance(child, nn.AdaptiveAvgPool2d):
                    setattr(parent, name, _Pool(child.output_size))

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        features = self.trunk(images)
        if self.gives_features:
            return tuple(features)
        return (self.logits(self.head, features, images.shape[2:]),)


class _Pool(nn.Module):
    def __init__(self, size: Any) -> None:
        super().__init__()
        self.size = (size, size) if isinstance(size, int) else size

    def forward(self, x: Tensor) -> Tensor:
        return adaptive_pool(x, self.size)


def export_graph(graph: Graph, metadata: dict[str, Any], out: Path, shape: Sequence[int]) -> str:
    """Write `out` if it agrees with PyTorch. Returns a sentence on its input sizes and error."""
    if torch.__version__ < '2.6':
        raise UserError(f'Exporting a graph needs torch 2.6 or later, not {torch.__version__}.')
    graph = graph.cpu().eval().requires_grad_(False)
    channels = next(graph.parameters()).shape[1]
    example = torch.randn(2, channels, *shape)
    # Check other batch sizes, and image sizes that the strides and pooling grids do not divide.
    fixed = [example[:1], torch.randn(3, channels, *shape)]
    sizes = (shape[0] + 37, shape[1] + 70), (max(shape[0] // 2, 64) + 1, max(shape[1] // 3, 64))
    attempts = {'any size': [example[:1], *(torch.randn(3, channels, *size) for size in sizes)]}
    attempts[f'size {shape[0]}×{shape[1]}'] = fixed
    for kind, trials in attempts.items():
        facts = {**metadata, 'shape': [channels, *shape], 'dynamic_size': trials is not fixed}
        try:
            error = _export(graph, facts, out, example, trials)
        except Exception as failure:  # tracing fails in many ways, and a fixed size avoids most
            if trials is not fixed:
                continue
            if isinstance(failure, UserError):
                raise
            reason = str(failure).strip().partition('\n')[0]
            raise UserError(f'This model cannot be exported: {reason}') from failure
        return f'It takes any batch at {kind}, and matches PyTorch to {error:.1e} of its outputs.'
    raise AssertionError('the last attempt returns or raises')


def _export(
    graph: Graph, metadata: dict[str, Any], out: Path, example: Tensor, trials: Sequence[Tensor]
) -> float:
    axes = {0: 'batch', 2: 'height', 3: 'width'} if metadata['dynamic_size'] else {0: 'batch'}
    errors: list[float] = []
    text = json.dumps(metadata)

    def write(path: Path) -> None:
        with quiet():
            free = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
            program = torch.export.export(graph, (example,), dynamic_shapes=(free,))
            if out.suffix == '.onnx':
                count = len(graph(example[:1]))
                maps = [f'features{i}' for i in range(count)]
                _save_onnx(program, path, axes, maps if graph.gives_features else ['logits'], text)
            else:
                with path.open('wb') as file:
                    torch.export.save(program, file, extra_files={METADATA_KEY: text})
            run, _ = load_exported(path, out.suffix)
            errors.extend(_difference(run, graph, images) for images in trials)
        if not all(error <= TOLERANCE for error in errors):
            worst = max(errors)
            raise UserError(f'The export differs from PyTorch by {worst:.2g}. It was not kept.')

    write_whole(out, write)
    return max(errors)


def _save_onnx(
    program: Any, path: Path, axes: dict[int, str], outputs: list[str], metadata: str
) -> None:
    import onnx

    exported: Any = torch.onnx.export(
        program,
        dynamo=True,
        opset_version=OPSET,
        verbose=False,
        input_names=['images'],
        output_names=outputs,
    )
    dimensions = exported.model.graph.inputs[0].shape
    exported.rename_axes({dimensions[axis]: name for axis, name in axes.items()})
    model = exported.model_proto
    if custom := {node.op_type for node in model.graph.node if node.domain not in ('', 'ai.onnx')}:
        raise UserError(f'The graph needs operators that are not standard: {", ".join(custom)}.')
    for node in model.graph.node:  # these hold stack traces, with the paths of this machine
        del node.metadata_props[:]
    onnx.helper.set_model_props(model, {METADATA_KEY: metadata})
    path.write_bytes(model.SerializeToString())


def _difference(run: Callable[[Tensor], Sequence[Tensor]], graph: Graph, images: Tensor) -> float:
    pairs = zip(run(images), graph(images), strict=True)
    differences = [
        (got - true).abs().max() / true.abs().max().clamp(min=1e-6)
        if got.shape == true.shape
        else torch.tensor(torch.inf)
        for got, true in pairs
    ]
    return float(torch.stack(differences).max())
