"""Build a config's model, outside a runner or inside one."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from mmengine.config import Config, ConfigDict
from mmengine.device import get_device
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import DATASETS, MODELS, DefaultScope

from rdnet_mm.cfg.walk import datasets, nodes, type_name
from rdnet_mm.compat.half_outputs import upcast_outputs
from rdnet_mm.compat.packages import TOOLBOXES, require_toolbox
from rdnet_mm.engine.checkpoints import load as checkpoints
from rdnet_mm.engine.checkpoints.class_order import dataset_meta, stated_classes, trained_classes
from rdnet_mm.engine.error_messages import building
from rdnet_mm.weights.layouts import state_of

#: For each toolbox, our part that has a stock part's arguments, weights and results.
FAST_TYPES = {
    'mmseg': {
        'UPerHead': 'FusedUPerHead',
        'FCNHead': 'FusedFCNHead',
        'EncoderDecoder': 'FusedEncoderDecoder',
    },
    'mmdet': {
        'SingleRoIExtractor': 'Float32RoIExtractor',
        'RPNHead': 'SparseRPNHead',
        'FPN': 'FastFPN',
        'DetDataPreprocessor': 'FastDetDataPreprocessor',
        'StandardRoIHead': 'BatchedStandardRoIHead',
        'CascadeRoIHead': 'BatchedCascadeRoIHead',
        'FCNMaskHead': 'FastFCNMaskHead',
        'FasterRCNN': 'FusedFasterRCNN',
        'MaskRCNN': 'FusedMaskRCNN',
        'CascadeRCNN': 'FusedCascadeRCNN',
    },
}
STOCK_TYPES = {fast: stock for types in FAST_TYPES.values() for stock, fast in types.items()}


def build_model(model_cfg: Mapping[str, Any]) -> Any:
    """Build a model in the current scope, and word the mistakes that its config may hold."""
    for node in nodes(model_cfg):
        scope = str(node.get('type')).partition('.')[0]
        if scope in TOOLBOXES:
            require_toolbox(scope)
    with building('model'):
        model = MODELS.build(ConfigDict(deepcopy(model_cfg)))
    upcast_outputs(model)
    return model


def model_of(cfg: Config) -> Any:
    """The config's model for one process, as constructed: it fetches no weights."""
    model_cfg = dict(cfg.model)
    if 'data_preprocessor' in cfg:
        model_cfg.setdefault('data_preprocessor', cfg.data_preprocessor)
    with DefaultScope.overwrite_default_scope(cfg.get('default_scope')):
        return revert_sync_batchnorm(build_model(model_cfg))


def trained_model(cfg: Config, source: str) -> Any:
    """The config's model on the best device, with all of `source` loaded, in eval mode.

    Its `dataset_meta` is the checkpoint's, with `classes` from the config if that has none.
    """
    checkpoint = checkpoints.read(source)
    model = model_of(cfg)
    checkpoints.load_model(model, state_of(checkpoint), source)
    # Its colours and category ids go by its own classes, which the config may overrule.
    model.dataset_meta = {} if stated_classes(cfg, checkpoint) else dataset_meta(checkpoint)
    names = trained_classes(cfg, checkpoint, source) or _config_classes(cfg)
    numbers = range(len(names), class_count(cfg))  # a head may have more outputs than names
    model.dataset_meta['classes'] = [*map(str, names), *map(str, numbers)]
    model.to(get_device()).eval()  # some of mmdet's models return None from this
    return model


def _config_classes(cfg: Config) -> Sequence[str]:
    if not cfg.get('test_dataloader'):
        return ()
    dataset = datasets(cfg.test_dataloader)[0]
    with DATASETS.switch_scope_and_registry(cfg.get('default_scope')) as registry:
        built_in = getattr(registry.get(type_name(dataset)), 'METAINFO', {})
    names = {**built_in, **(dataset.get('metainfo') or {})}.get('classes') or ()
    one_logit = (len(names), class_count(cfg)) == (2, 1)  # tells two classes apart
    return names if one_logit or len(names) == class_count(cfg) else ()


def with_stock_parts(cfg: Config) -> Config:
    """A copy of `cfg` with the toolbox's own part in place of each of our fast ones."""
    cfg = deepcopy(cfg)
    for node in nodes(cfg.model):
        if type_name(node) in STOCK_TYPES:
            node['type'] = STOCK_TYPES[type_name(node)]
        if type_name(node.get('conv_cfg') or {}) == 'FastConv2d':
            del node['conv_cfg']
    return cfg


def class_count(cfg: Config) -> int:
    return next((node['num_classes'] for node in nodes(cfg.model) if 'num_classes' in node), 1)
