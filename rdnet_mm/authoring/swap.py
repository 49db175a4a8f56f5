"""Put one of our backbones into a config, by general rules and with no list of model names."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from typing import Any

import torch
from mmengine.config import Config, ConfigDict
from mmengine.registry import DefaultScope

from rdnet_mm.authoring import wiring
from rdnet_mm.authoring.optimizer import adapt_optimizer
from rdnet_mm.cfg.walk import drop_pretrained, nodes, type_name
from rdnet_mm.engine.build import build_model, class_count, model_of
from rdnet_mm.errors import UserError
from rdnet_mm.tasks import task_of
from rdnet_mm.weights.backbones import BACKBONES, BackboneSpec

IMAGENET_MEAN, IMAGENET_STD = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]


def swap(original: Config, name: str, keep_optimizer: bool = False) -> tuple[Config, list[str]]:
    """A copy of `original` with the backbone `name`, and a line for each change.

    Raises:
        UserError: With the reason why this config cannot take the backbone.
    """
    cfg, task = deepcopy(original), task_of(original)
    if not cfg.model.get('backbone'):
        raise UserError('it has no `model.backbone`: its network is nested in another model.')
    with DefaultScope.overwrite_default_scope(cfg.default_scope):
        old = without_downloads(cfg).model.backbone
        with _refusing('its own backbone does not run here'):
            old_backbone = build_model(old)
            side = old.get('img_size') or old.get('input_size') or task.recipe.trial_size
            side = side if isinstance(side, int) else side[0]
            outputs = wiring.probe(old_backbone, old.get('in_channels', 3), side)
        with _refusing('its neck does not take other features'):
            changes = _replace_backbone(cfg, BACKBONES[name], outputs)
    changes += _drop_old_run(cfg) + _normalise(cfg) + _use_fast_parts(cfg)
    if cfg.get('optim_wrapper'):
        with _refusing('the result does not build'):
            names = [name for name, _ in model_of(without_downloads(cfg)).named_parameters()]
        changes += adapt_optimizer(cfg, names, keep_optimizer)
    imports = (cfg.get('custom_imports') or {}).get('imports', [])
    imports = [imports] if isinstance(imports, str) else list(imports)
    cfg.custom_imports = {'imports': list(dict.fromkeys([*imports, 'rdnet_mm.plugin']))}
    cfg.setdefault('runner_type', 'RecipeRunner')
    return cfg, changes


@contextmanager
def _refusing(reason: str) -> Iterator[None]:
    """Turn any error from a toolbox's model into a `UserError` that starts with `reason`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        detail = str(error).strip().partition('\n')[0]
        raise UserError(f'{reason}: {type(error).__name__}: {detail}') from error


def _replace_backbone(cfg: Config, spec: BackboneSpec, outputs: list[wiring.Output]) -> list[str]:
    """Put `spec` in place of the backbone that gave `outputs`. Returns a line for each change."""
    model, task = cfg.model, task_of(cfg)
    old, before = model.backbone, deepcopy(model)
    old_strides = [output.stride for output in outputs]
    options = dict(spec.task_options.get(task.name, {}))
    fit_pooling = task.recipe.fit_pooling
    if fit_pooling and fit_pooling(model, old_strides[-1] is None, bool(spec.pooling_options)):
        outputs = [outputs[-1]._replace(stride=32)]  # a head that reads a vector needs no finer map
        options.update(spec.pooling_options)
    output_stride, stages = _choose_stages(cfg, outputs)
    new: dict[str, Any] = {'type': f'mmpretrain.{spec.type}', 'arch': spec.arch}
    new['out_indices'] = tuple(sorted(set(stages.values())))
    if output_stride != 32:
        new['output_stride'] = output_stride
    if old.get('in_channels', 3) != 3:
        new['in_channels'] = old.in_channels
    frozen = old.get('frozen_stages', -1)
    if frozen > 1:  # detectors freeze one stage of a ResNet by convention, so 1 is dropped
        new['frozen_stages'] = min(frozen, 4)
    new.update(drop_path_rate=spec.drop_path_rate, **options)
    model.backbone = ConfigDict(new, init_cfg={'type': 'Pretrained', 'checkpoint': spec.weights})

    widths = spec.skeleton().out_channels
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
        f'backbone: {type_name(old)} (strides {old_strides}) → {spec.type} {spec.arch} '
        f'(strides {strides}), from {spec.weights}'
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
    """The new `output_stride`, and the new stage for each old output that has to be replaced."""
    everything = list(range(len(outputs)))
    reads = [wiring.indices_read(head, len(outputs)) for head in wiring.heads(cfg.model)]
    by_index = not cfg.model.get('neck') and reads and all(reads)
    used = sorted({i for read in reads for i in read or ()}) if by_index else everything
    if by_index and len(outputs) <= 4:  # keep every `in_index`, if each output has a match
        with suppress(UserError):
            output_stride, stages = wiring.match_stages(outputs, everything)
            if _is_exact(outputs, output_stride, stages):
                used = everything
    output_stride, stages = wiring.match_stages(outputs, used)
    if len(outputs) > 1 and len({o.stride for o in outputs}) == 1:
        raise UserError(f'its backbone gives {len(outputs)} maps of one size, as a ViT does.')
    if not by_index and not _is_exact(outputs, output_stride, stages):
        raise UserError(
            f'its neck or head needs strides {[o.stride for o in outputs]} in that order, '
            'which the new backbone does not give.'
        )
    return output_stride, stages


def _is_exact(outputs: list[wiring.Output], output_stride: int, stages: dict[int, int]) -> bool:
    """Whether each output gets a stage of its own, in the same order and of the same stride."""
    ours, order = wiring.stage_strides(output_stride), [stages[i] for i in sorted(stages)]
    return order == sorted(set(order)) and all(ours[stages[i]] == outputs[i].stride for i in stages)


def _rewire(cfg: Config, before: Any, outputs: list[wiring.Output], new: list[int]) -> list[int]:
    """Give the necks and heads their `new` input channels. Returns which `outputs` they read."""
    old, strides = [o.channels for o in outputs], [o.stride for o in outputs]
    read = list(range(len(outputs)))
    if before.get('neck') and cfg.model.get('neck'):
        necks = before.neck, cfg.model.neck
        old_neck, new_neck = (neck[0] if isinstance(neck, list) else neck for neck in necks)
        wiring.rewire(new_neck, old, new)
        # Some necks pass their inputs on, to heads that then need rewiring too.
        side = task_of(cfg).recipe.trial_size
        old, _ = wiring.probe_neck(old_neck, old, strides, side)
        new, read = wiring.probe_neck(new_neck, new, strides, side)
    if old != new:
        for head in wiring.readers(wiring.heads(cfg.model)):
            wiring.rewire(head, old, new)
    return read


def _drop_old_run(cfg: Config) -> list[str]:
    """Remove what ties the config to the original's work folder and weights."""
    dropped = []
    for key, blank in ('work_dir', None), ('resume', False):
        if cfg.get(key):
            cfg[key] = blank
            dropped.append(f"{key}: dropped, so that the original's run is left alone")
    weights = "dropped, as it held the old backbone's weights"
    for owner, key in (cfg, 'load_from'), (cfg.model, 'pretrained'):
        if owner.get(key):
            owner[key] = None
            dropped.append(f'{key}: {weights}')
    if drop_pretrained(cfg.model):
        dropped.append(f'init_cfg: {weights}')
    return dropped


def _normalise(cfg: Config) -> list[str]:
    """Preprocess images as the backbone's ImageNet weights expect: RGB, with that mean and std."""
    if cfg.model.backbone.get('in_channels', 3) != 3:
        return ['pixels: left as they are, since the input is not RGB']
    loaders = cfg.get('train_dataloader'), cfg.get('test_dataloader')
    steps = {type_name(node) for node in nodes(loaders)}
    if 'Normalize' in steps:
        raise UserError('its pipeline normalises pixels. Move that to `data_preprocessor` first.')
    owner = cfg.model if cfg.model.get('data_preprocessor') else cfg
    if not owner.get('data_preprocessor'):
        raise UserError('it has no `data_preprocessor` to normalise pixels in.')
    preprocessor = owner.data_preprocessor
    wanted: dict[str, Any] = {'mean': IMAGENET_MEAN, 'std': IMAGENET_STD}
    if any(step.startswith('LoadImage') for step in steps):  # files load as BGR; CIFAR does not
        wanted[task_of(cfg).recipe.to_rgb_key] = True
    if preprocessor.get('rgb_to_bgr'):
        wanted['rgb_to_bgr'] = False
    if all(preprocessor.get(key) == value for key, value in wanted.items()):
        return []
    preprocessor.update(wanted)
    return ["pixels: RGB, with ImageNet's mean and std"]


def _use_fast_parts(cfg: Config) -> list[str]:
    fast, changes = task_of(cfg).fast_types, []
    for node in nodes(cfg.model):
        if node.get('type') in fast:
            changes.append(f'{node["type"]} → {fast[node["type"]]}: the same weights and results')
            node['type'] = fast[node['type']]
    return list(dict.fromkeys(changes))


def without_downloads(cfg: Config) -> Config:
    """A copy that builds offline. Some models fetch a teacher's weights as they are constructed."""
    cfg = deepcopy(cfg)
    for node in nodes(cfg.model):
        drop_pretrained(node)
        node.update({k: None for k, v in node.items() if isinstance(v, str) and '://' in v})
    return cfg


def prove(cfg: Config) -> None:
    """Build the config's model and run an image through it, or raise with the reason."""
    task, channels = task_of(cfg), cfg.model.backbone.get('in_channels', 3)
    shape = task.recipe.trial_size, task.recipe.trial_size
    with DefaultScope.overwrite_default_scope(cfg.default_scope), torch.no_grad():
        with _refusing('the result does not build'):
            model = model_of(without_downloads(cfg))
        with _refusing('the result does not run'):
            if try_training := task.recipe.try_training:
                try_training(model, task.random_batch(2, shape, class_count(cfg), channels))
            model.eval()
            model.test_step(task.random_batch(1, shape, class_count(cfg), channels))
