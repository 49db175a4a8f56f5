"""Stock: what a user would assemble without us, from timm's RDNet and the toolbox's own parts."""

from mmengine.optim import AmpOptimWrapper, OptimWrapper

from rdnet_mm.authoring.swap import swap
from rdnet_mm.cli.common import load_config
from rdnet_mm.engine.build import with_stock_parts
from rdnet_mm.engine.optim.fused_layouts import match_layouts
from rdnet_mm.weights.backbones import KEEP
from rdnet_mm.weights.layouts import our_key

#: The toolboxes' own configs that are timed before and after `swap --backbone keep`.
UPERNET_CONVNEXT = 'mmseg::convnext/convnext-tiny_upernet_8xb2-amp-160k_ade20k-512x512.py'
MASK_RCNN_R50 = 'mmdet::mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py'


def both_configs(name, *options):
    """Stock's config and ours. A toolbox's own config is stock, and ours keeps its backbone."""
    cfg = load_config(name, options)
    return (cfg, swap(cfg, KEEP)[0]) if '::' in name else (stock_config(cfg), cfg)


def stock_config(cfg):
    """`cfg` with timm's backbone and stock necks and heads, which take the same weights."""
    stock, backbone = with_stock_parts(cfg), cfg.model.backbone
    stock.model.backbone = dict(
        type='mmpretrain.TIMMBackbone',
        model_name=f'rdnet_{backbone.arch}',
        features_only=True,
        drop_path_rate=backbone.drop_path_rate,
    )
    return stock


def stock_optimizer(model, our_model, ours, dtype=None):
    """mmengine's wrapper for the stock `model`, with the groups and settings of the wrapper `ours`.

    mmengine's own constructor makes a group for each parameter. That is slow, and easily avoided.
    """
    names = {parameter: name for name, parameter in our_model.named_parameters()}
    theirs = {_our_name(name): parameter for name, parameter in model.named_parameters()}
    groups = [
        group | {'params': [theirs.pop(names[p]) for p in group['params'] if names[p] in theirs]}
        for group in ours.optimizer.param_groups
    ]
    assert not theirs, f'no group has {list(theirs)}'
    fused = ours.optimizer.defaults['fused']
    optimizer = type(ours.optimizer)([group for group in groups if group['params']], fused=fused)
    match_layouts(optimizer)
    clipping = ours.clip_grad_kwargs and dict(ours.clip_grad_kwargs)
    if dtype:
        return AmpOptimWrapper(optimizer=optimizer, clip_grad=clipping, dtype=dtype)
    return OptimWrapper(optimizer, clip_grad=clipping)


def _our_name(name):
    part, _, rest = name.partition('.')
    return f'{part}.{our_key(rest)}' if part == 'backbone' else name
