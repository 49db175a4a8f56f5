"""Put one of our backbones into a config, by general rules and with no list of model names."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from mmengine.config import Config, ConfigDict
from mmengine.registry import DefaultScope

from rdnet_mm.authoring import wiring
from rdnet_mm.authoring.optimizer import adapt_optimizer
from rdnet_mm.cfg.walk import nodes, type_name
from rdnet_mm.compat.packages import TOOLBOXES
from rdnet_mm.engine.build import FAST_TYPES, build_model, class_count, model_of
from rdnet_mm.errors import UserError
from rdnet_mm.nn import lcfnet_channels, rdnet_channels
from rdnet_mm.tasks.samples import random_batch
from rdnet_mm.weights.zoo import BACKBONES

IMAGENET_MEAN, IMAGENET_STD = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]


@dataclass
class Swapped:
    cfg: Config
    #: What changed, a line each.
    changes: list[str]


def swap(original: Config, name: str, keep_optimizer: bool = False) -> Swapped:
    """A copy of `original` around the backbone `name`. Raises, with the reason, if it cannot be."""
    cfg = deepcopy(original)
    if cfg.get('default_scope') not in TOOLBOXES:
        raise UserError(f'its `default_scope` is not one of {", ".join(TOOLBOXES)}.')
    if not cfg.model.get('backbone'):
        raise UserError('it has no `model.backbone`: its network is nested in another model.')
    with DefaultScope.overwrite_default_scope(cfg.default_scope):
        old = without_downloads(cfg).model.backbone
        with _refusing('its own backbone does not run here'):
            old_backbone = build_model(old)
            side = old.get('img_size') or old.get('input_size') or wiring.SIDES[cfg.default_scope]
            side = side if isinstance(side, int) else side[0]
            outputs = wiring.probe(old_backbone, old.get('in_channels', 3), side)
        with _refusing('its neck does not take other features'):
            changes = _replace_backbone(cfg, name, outputs)
    changes += _drop_old_run(cfg) + _normalise(cfg) + _use_fast_parts(cfg)
    if cfg.get('optim_wrapper'):
        with _refusing('the result does not build'):
            names = [name for name, _ in model_of(without_downloads(cfg)).named_parameters()]
        changes += adapt_optimizer(cfg, names, keep_optimizer)
    imports = (cfg.get('custom_imports') or {}).get('imports', [])
    imports = [imports] if isinstance(imports, str) else list(imports)
    cfg.custom_imports = {'imports': list(dict.fromkeys([*imports, 'rdnet_mm.plugin']))}
    cfg.setdefault('runner_type', 'RecipeRunner')
    return Swapped(cfg, changes)


@contextmanager
def _refusing(reason: str) -> Iterator[None]:
    """Models fail in every way, and each failure here is a reason to refuse."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        detail = str(error).strip().partition('\n')[0]
        raise UserError(f'{reason}: {type(error).__name__}: {detail}') from error


def _replace_backbone(cfg: Config, name: str, outputs: list[wiring.Output]) -> list[str]:
    model, (kind, arch, weights) = cfg.model, BACKBONES[name]
    old, before = model.backbone, deepcopy(cfg.model)
    old_strides = [output.stride for output in outputs]
    pooled = old_strides[-1] is None
    only_pools = (
        type_name(model.get('neck') or {}) == 'GlobalAveragePooling'
        if not isinstance(model.get('neck'), list)
        else False
    )
    if cfg.default_scope == 'mmpretrain' and (pooled or only_pools):
        outputs = [outputs[-1]._replace(stride=32)]  # a classifier needs no finer map
    output_stride, stages = _choose_stages(cfg, outputs)
    new: dict[str, Any] = {'type': f'mmpretrain.{kind}', 'arch': arch}
    new['out_indices'] = tuple(sorted(set(stages.values())))
    if output_stride != 32:
        new['output_stride'] = output_stride
    if old.get('in_channels', 3) != 3:
        new['in_channels'] = old.in_channels
    frozen = old.get('frozen_stages', -1)
    if frozen > 1:  # 1 is only the custom for a ResNet in a detector
        new['frozen_stages'] = min(frozen, 4)
    new['drop_path_rate'] = (
        {'small': 0.2, 'base': 0.3, 'large': 0.4}.get(arch, 0.1) if kind == 'RDNet' else 0.1
    )
    if cfg.default_scope == 'mmpretrain':
        if kind == 'RDNet' and (pooled or only_pools):  # its final norm has weights too
            new['gap_before_final_norm'] = True
            if only_pools:
                model.neck = None
        elif pooled and not model.get('neck'):
            model.neck = {'type': 'GlobalAveragePooling'}
    elif kind == 'LCFNet':
        new['norm_cfg'] = {'type': 'SyncBN'}
    elif cfg.default_scope == 'mmdet':  # as in the released detectors
        new['out_norm_cfg'] = {'type': 'GN', 'num_groups': 1}
    model.backbone = ConfigDict(new, init_cfg={'type': 'Pretrained', 'checkpoint': weights})

    widths = (rdnet_channels if kind == 'RDNet' else lcfnet_channels)(arch)
    fed = _rewire(cfg, before, outputs, [widths[stages.get(i, 3)] for i in range(len(outputs))])
    if 'out_norm_cfg' in new and len(fed) < len(outputs):
        # The norm of an output that nothing reads would get no gradient, which DDP refuses.
        model.backbone.out_norm_indices = tuple(stages[i] for i in fed)
    if not before.get('neck'):
        for head in wiring.readers(wiring.heads(model)):
            if (read := wiring.indices_read(head, len(outputs))) is not None:
                moved = [new['out_indices'].index(stages[i]) for i in read]
                if moved != read or len(new['out_indices']) != len(outputs):
                    head['in_index'] = moved[0] if isinstance(head['in_index'], int) else moved

    strides = [wiring.stage_strides(output_stride)[i] for i in new['out_indices']]
    changes = [
        f'backbone: {type_name(old)} (strides {old_strides}) → {kind} {arch} '
        f'(strides {strides}), from {weights}'
    ]
    if frozen > 0:
        changes.append(f'frozen_stages: {frozen} → {new.get("frozen_stages", "none")}')
    if (old_strides[-1] or 32) < strides[-1]:
        changes.append('input: the last map is now coarser, so resize small images in the pipeline')
    return changes + [
        f'{key}: {"removed" if model[key] is None else "rewired to the new features"}'
        for key in model
        if key != 'backbone' and model[key] != before.get(key)
    ]


def _choose_stages(cfg: Config, outputs: list[wiring.Output]) -> tuple[int, dict[int, int]]:
    everything = list(range(len(outputs)))
    reads = [wiring.indices_read(head, len(outputs)) for head in wiring.heads(cfg.model)]
    by_index = not cfg.model.get('neck') and reads and all(reads)
    used = sorted({i for read in reads for i in read or ()}) if by_index else everything
    if by_index and len(outputs) <= 4:  # keep the outputs in their places, if they all have one
        try:
            output_stride, stages = wiring.match_stages(outputs, everything)
            if _is_exact(outputs, output_stride, stages):
                used = everything
        except UserError:
            pass
    output_stride, stages = wiring.match_stages(outputs, used)
    if len({o.stride for o in outputs}) == 1 < len(outputs):
        raise UserError(f'its backbone gives {len(outputs)} maps of one size, as a ViT does.')
    if not by_index and not _is_exact(outputs, output_stride, stages):
        raise UserError(
            f'its neck or head needs strides {[o.stride for o in outputs]} in that order, '
            'which our stages do not give.'
        )
    return output_stride, stages


def _is_exact(outputs: list[wiring.Output], output_stride: int, stages: dict[int, int]) -> bool:
    ours, order = wiring.stage_strides(output_stride), [stages[i] for i in sorted(stages)]
    return order == sorted(set(order)) and all(ours[stages[i]] == outputs[i].stride for i in stages)


def _rewire(cfg: Config, before: Any, outputs: list[wiring.Output], new: list[int]) -> list[int]:
    """Give the necks and heads their `new` input channels. Returns which `outputs` they read."""
    old, strides = [o.channels for o in outputs], [o.stride for o in outputs]
    read = list(range(len(outputs)))
    necks = [part.get('neck') for part in (before, cfg.model)]
    if all(necks):
        wiring.rewire(necks[1][0] if isinstance(necks[1], list) else necks[1], old, new)
        # Some necks pass their inputs on, to heads that then need rewiring too.
        first = [neck[0] if isinstance(neck, list) else neck for neck in necks]
        (old, _), (new, read) = (
            wiring.probe_neck(n, c, strides, wiring.SIDES[cfg.default_scope])
            for n, c in zip(first, (old, new), strict=True)
        )
    if old != new:
        for head in wiring.readers(wiring.heads(cfg.model)):
            wiring.rewire(head, old, new)
    return read


def _drop_old_run(cfg: Config) -> list[str]:
    dropped = []
    for key, blank in ('work_dir', None), ('resume', False):
        if cfg.get(key):
            cfg[key] = blank
            dropped.append(f"{key}: dropped, so that the original's run is left alone")
    whole = type_name(next(nodes(cfg.model.get('init_cfg')), {})) == 'Pretrained'
    for owner, key in (cfg, 'load_from'), (cfg.model, 'pretrained'), (cfg.model, 'init_cfg'):
        if owner.get(key) and (key != 'init_cfg' or whole):
            owner[key] = None
            dropped.append(f"{key}: dropped, as it held the old backbone's weights")
    return dropped


def _normalise(cfg: Config) -> list[str]:
    """Give the network the pixels that its ImageNet weights were trained on."""
    if cfg.model.backbone.get('in_channels', 3) != 3:
        return ['pixels: left as they are, since the input is not RGB']
    steps = {
        type_name(node) for node in nodes([cfg.get('train_dataloader'), cfg.get('test_dataloader')])
    }
    if 'Normalize' in steps:
        raise UserError('its pipeline normalises pixels. Move that to `data_preprocessor` first.')
    owner = cfg.model if cfg.model.get('data_preprocessor') else cfg
    if not owner.get('data_preprocessor'):
        raise UserError('it has no `data_preprocessor` to normalise pixels in.')
    preprocessor = owner.data_preprocessor
    wanted: dict[str, Any] = {'mean': IMAGENET_MEAN, 'std': IMAGENET_STD}
    if any(step.startswith('LoadImage') for step in steps):  # files load as BGR; CIFAR does not
        wanted['to_rgb' if cfg.default_scope == 'mmpretrain' else 'bgr_to_rgb'] = True
    if preprocessor.get('rgb_to_bgr'):
        wanted['rgb_to_bgr'] = False
    if all(preprocessor.get(key) == value for key, value in wanted.items()):
        return []
    preprocessor.update(wanted)
    return ["pixels: RGB, with ImageNet's mean and std"]


def _use_fast_parts(cfg: Config) -> list[str]:
    fast, changes = FAST_TYPES.get(cfg.default_scope, {}), []
    for node in nodes(cfg.model):
        if node.get('type') in fast:
            changes.append(f'{node["type"]} → {fast[node["type"]]}: the same weights and results')
            node['type'] = fast[node['type']]
    return list(dict.fromkeys(changes))


def without_downloads(cfg: Config) -> Config:
    """A copy that builds offline. Some models fetch a teacher's weights as they are constructed."""
    cfg = deepcopy(cfg)
    for node in nodes(cfg.model):
        if type_name(next(nodes(node.get('init_cfg')), {})) == 'Pretrained':
            node['init_cfg'] = None
        node.update({k: None for k, v in node.items() if isinstance(v, str) and '://' in v})
    return cfg


def prove(cfg: Config) -> None:
    """Build the config's model and run an image through it, or raise with the reason."""
    with DefaultScope.overwrite_default_scope(cfg.default_scope), torch.no_grad():
        with _refusing('the result does not build'):
            model = model_of(without_downloads(cfg))
        with _refusing('the result does not run'):
            shape, channels = (
                (wiring.SIDES[cfg.default_scope],) * 2,
                cfg.model.backbone.get('in_channels', 3),
            )
            if cfg.default_scope == 'mmseg':  # only training reaches the auxiliary heads
                model.data_preprocessor.size, model.data_preprocessor.size_divisor = shape, None
                batch = random_batch('mmseg', 2, shape, class_count(cfg), channels)
                model(**model.data_preprocessor(batch, True), mode='loss')
            model.eval()
            model.test_step(random_batch(cfg.default_scope, 1, shape, class_count(cfg), channels))
