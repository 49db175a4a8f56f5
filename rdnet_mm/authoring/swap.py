"""Give a config another backbone and our fast parts, by general rules and no list of models."""

from copy import deepcopy
from typing import Any

from mmengine.config import Config
from mmengine.registry import DefaultScope

from rdnet_mm.authoring import wiring
from rdnet_mm.authoring.backbones import backbone_named
from rdnet_mm.authoring.optimizer import adapt_optimizer
from rdnet_mm.authoring.replacement import replace_backbone
from rdnet_mm.authoring.trial import without_downloads
from rdnet_mm.cfg.walk import drop_pretrained, nodes, type_name
from rdnet_mm.engine.build import build_model, model_of
from rdnet_mm.errors import UserError, refusing
from rdnet_mm.tasks import task_of
from rdnet_mm.weights.backbones import KEEP, BackboneSpec


def swap(original: Config, name: str, keep_optimizer: bool = False) -> tuple[Config, list[str]]:
    """A copy of `original` with the backbone `name`, and a line for each change.

    With the name 'keep', the backbone and the recipe stay as they are.

    Raises:
        UserError: With the reason why this config cannot take the backbone.
    """
    cfg = deepcopy(original)
    changes = [] if name == KEEP else _change_backbone(cfg, backbone_named(name))
    changes += _leave_old_run(cfg) + _use_fast_parts(cfg)
    if name != KEEP and cfg.get('optim_wrapper'):
        with refusing('the result does not build'):
            names = [name for name, _ in model_of(without_downloads(cfg)).named_parameters()]
        changes += adapt_optimizer(cfg, names, keep_optimizer)
    stated = dict(cfg.get('custom_imports') or {})
    imports = stated.get('imports', [])
    imports = [imports] if isinstance(imports, str) else list(imports)
    cfg.custom_imports = {**stated, 'imports': list(dict.fromkeys([*imports, 'rdnet_mm.plugin']))}
    cfg.setdefault('runner_type', 'RecipeRunner')
    return cfg, changes


def _change_backbone(cfg: Config, spec: BackboneSpec) -> list[str]:
    task = task_of(cfg)
    if not cfg.model.get('backbone'):
        raise UserError('it has no `model.backbone`: its network is nested in another model.')
    with DefaultScope.overwrite_default_scope(cfg.default_scope):
        old = without_downloads(cfg).model.backbone
        with refusing('its own backbone does not run here'):
            old_backbone = build_model(old)
            side = old.get('img_size') or old.get('input_size') or task.recipe.trial_size
            side = side if isinstance(side, int) else side[0]
            outputs = wiring.probe(old_backbone, old.get('in_channels', 3), side)
        with refusing('its neck does not take other features'):
            changes = replace_backbone(cfg, spec, outputs)
    return changes + _drop_old_weights(cfg) + _normalise(cfg, spec)


def _leave_old_run(cfg: Config) -> list[str]:
    """Remove what ties the config to the original's work folder."""
    dropped = []
    for key, blank in ('work_dir', None), ('resume', False):
        if cfg.get(key):
            cfg[key] = blank
            dropped.append(f"{key}: dropped, so that the original's run is left alone")
    return dropped


def _drop_old_weights(cfg: Config) -> list[str]:
    dropped = []
    weights = "dropped, as it held the old backbone's weights"
    for owner, key in (cfg, 'load_from'), (cfg.model, 'pretrained'):
        if owner.get(key):
            owner[key] = None
            dropped.append(f'{key}: {weights}')
    if drop_pretrained(cfg.model):
        dropped.append(f'init_cfg: {weights}')
    return dropped


def _normalise(cfg: Config, spec: BackboneSpec) -> list[str]:
    """Preprocess images as the backbone's weights expect: RGB, with their mean and std."""
    loaders = cfg.get('train_dataloader'), cfg.get('test_dataloader')
    has_bands = any(type_name(node) == 'LoadImage' and node.get('bands') for node in nodes(loaders))
    if has_bands or cfg.model.backbone.get('in_channels', 3) != 3:
        return ['pixels: left as they are, since the input is not an RGB photo']
    steps = {type_name(node) for node in nodes(loaders)}
    if 'Normalize' in steps:
        raise UserError('its pipeline normalises pixels. Move that to `data_preprocessor` first.')
    owner = cfg.model if cfg.model.get('data_preprocessor') else cfg
    if not owner.get('data_preprocessor'):
        raise UserError('it has no `data_preprocessor` to normalise pixels in.')
    preprocessor = owner.data_preprocessor
    wanted: dict[str, Any] = {'mean': list(spec.mean), 'std': list(spec.std)}
    if any(step.startswith('LoadImage') for step in steps):  # files load as BGR; CIFAR does not
        wanted[task_of(cfg).recipe.to_rgb_key] = True
    if preprocessor.get('rgb_to_bgr'):
        wanted['rgb_to_bgr'] = False
    if all(preprocessor.get(key) == value for key, value in wanted.items()):
        return []
    preprocessor.update(wanted)
    return ["pixels: RGB, with the mean and std that the backbone's weights expect"]


def _use_fast_parts(cfg: Config) -> list[str]:
    fast, changes = task_of(cfg).fast_types, []
    for node in nodes(cfg.model):
        if node.get('type') in fast:
            changes.append(f'{node["type"]} → {fast[node["type"]]}: the same weights and results')
            node['type'] = fast[node['type']]
    return list(dict.fromkeys(changes))
