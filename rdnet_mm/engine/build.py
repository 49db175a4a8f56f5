"""Build a config's model, outside a runner or inside one."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

from mmengine.config import Config, ConfigDict
from mmengine.device import get_device
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import DATASETS, MODELS, DefaultScope

from rdnet_mm.cfg.walk import datasets, nodes, type_name
from rdnet_mm.compat.half_outputs import upcast_outputs
from rdnet_mm.compat.packages import TOOLBOXES, require_toolbox
from rdnet_mm.compat.registered_types import registered_types_only
from rdnet_mm.engine.checkpoints import load
from rdnet_mm.engine.checkpoints.class_order import dataset_meta, stated_classes, trained_classes
from rdnet_mm.engine.error_messages import building
from rdnet_mm.tasks import all_tasks
from rdnet_mm.weights.layouts import state_of


def build_model(model_cfg: Mapping[str, Any]) -> Any:
    """Build a model in the current scope, and turn mistakes in its config into a `UserError`."""
    for node in nodes(model_cfg):
        scope = str(node.get('type')).partition('.')[0]
        if scope in TOOLBOXES:
            require_toolbox(scope)
    with building('model'):
        model = MODELS.build(ConfigDict(deepcopy(model_cfg)))
    upcast_outputs(model)
    return model


@contextmanager
def scope_of(cfg: Config) -> Iterator[None]:
    """For building the config's parts. One that a model file held gets only registered types."""
    with (
        registered_types_only(cfg.get('stored_in')),
        DefaultScope.overwrite_default_scope(cfg.get('default_scope')),
    ):
        yield


def model_of(cfg: Config) -> Any:
    """Build the config's model for a single process, without loading or downloading weights."""
    model_cfg = dict(cfg.model)
    if 'data_preprocessor' in cfg:
        model_cfg.setdefault('data_preprocessor', cfg.data_preprocessor)
    with scope_of(cfg):
        return revert_sync_batchnorm(build_model(model_cfg))


def trained_model(cfg: Config, source: str) -> Any:
    """The config's model on the best device, with all of `source` loaded, in eval mode.

    Its `dataset_meta` is the checkpoint's, with `classes` from the config if that has none.
    """
    checkpoint = load.read(source)
    model = model_of(cfg)
    load.load_model(model, state_of(checkpoint), source)
    # The checkpoint's palette and category ids no longer apply if the config renames the classes.
    model.dataset_meta = {} if stated_classes(cfg, checkpoint) else dataset_meta(checkpoint)
    names = trained_classes(cfg, checkpoint, source) or _config_classes(cfg)
    numbers = range(len(names), class_count(cfg))  # a head may have more outputs than names
    model.dataset_meta['classes'] = [*map(str, names), *map(str, numbers)]
    model.to(get_device()).eval()  # some of mmdet's models return None from this
    return model


def _config_classes(cfg: Config) -> Sequence[str]:
    if not cfg.get('test_dataloader') or cfg.get('stored_in'):  # that has no data set
        return ()
    dataset = datasets(cfg.test_dataloader)[0]
    with DATASETS.switch_scope_and_registry(cfg.get('default_scope')) as registry:
        built_in = getattr(registry.get(type_name(dataset)), 'METAINFO', {})
    names = {**built_in, **(dataset.get('metainfo') or {})}.get('classes') or ()
    one_logit = (len(names), class_count(cfg)) == (2, 1)  # a binary head with a single output
    return names if one_logit or len(names) == class_count(cfg) else ()


def with_stock_parts(cfg: Config, but: Sequence[str] = ()) -> Config:
    """A copy of `cfg` with the toolbox's own part in place of each of our fast ones.

    Args:
        but: Stock types that get our fast part instead, whichever of the two `cfg` has.
    """
    cfg = deepcopy(cfg)
    replacements: dict[str, str] = {}
    for task in all_tasks():
        for stock, fast in task.fast_types.items():
            replacements |= {stock: f'{task.toolbox}.{fast}'} if stock in but else {fast: stock}
    for node in nodes(cfg.model):
        if type_name(node) in replacements:
            node['type'] = replacements[type_name(node)]
        if type_name(node.get('conv_cfg') or {}) == 'FastConv2d':
            del node['conv_cfg']
    return cfg


def class_count(cfg: Config, default: int = 1) -> int:
    """The model's `num_classes`: the largest, since a helper head, such as an RPN, has fewer."""
    counts = [node.get('num_classes') or 0 for node in nodes(cfg.get('model'))]
    return max(counts, default=0) or default
