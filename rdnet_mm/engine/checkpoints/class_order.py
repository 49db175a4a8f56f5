"""Match a data set's classes to a checkpoint's by name."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from mmengine.config import Config
from mmengine.runner import Runner

from rdnet_mm.cfg.walk import coco_datasets, nodes, type_name
from rdnet_mm.data.files import text_key
from rdnet_mm.data.formats.coco import CocoFile
from rdnet_mm.drawing.pictures import palette
from rdnet_mm.errors import UserError, some
from rdnet_mm.tasks.dataset_check import leaves
from rdnet_mm.tasks.relabel import LoadRelabelled

_SAME_ORDER = '`--cfg-options checkpoint_classes=config`'


def dataset_meta(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """What a checkpoint says of the data that it was trained on."""
    meta = checkpoint.get('meta', {}).get('dataset_meta') or {}
    if not isinstance(meta, Mapping):  # mmdet's ConcatDataset has a list if its parts differ
        meta = meta[0]
    return {key.lower(): value for key, value in meta.items()}


def stated_classes(cfg: Config, checkpoint: Mapping[str, Any]) -> Sequence[str] | None:
    """The config's `checkpoint_classes`, unless it was written for another checkpoint."""
    stated, meta = cfg.get('checkpoint_classes'), dataset_meta(checkpoint)
    if not stated or stated == 'config':
        return stated
    if not isinstance(stated, list | tuple):
        raise UserError(f"checkpoint_classes={stated!r} must be a list of names, or 'config'.")
    # A config that states the order of a stock checkpoint may go on to train checkpoints of its
    # own. Their order is certain, since `CocoFileDataset` labels by name.
    is_certain = 'category_ids' in meta and set(map(str, stated)) == set(meta.get('classes', ()))
    return None if is_certain else stated


def trained_classes(cfg: Config, checkpoint: Mapping[str, Any], source: str) -> list[str]:
    """The names of the checkpoint's outputs, in order. Empty means that they are the config's.

    The config's `checkpoint_classes`, a list of names or 'config', overrules the checkpoint.
    """
    if stated := stated_classes(cfg, checkpoint):
        return [] if stated == 'config' else list(map(str, stated))
    meta, legacy = dataset_meta(checkpoint), checkpoint.get('meta', {}).get('CLASSES') or ()
    names_each_output = any(node.get('num_classes') == len(legacy) for node in nodes(cfg.model))
    names = list(map(str, meta.get('classes') or (legacy if names_each_output else ())))
    if 'category_ids' not in meta:  # only `CocoFileDataset` saves them, and it labels by name
        _refuse_file_order(cfg, names, source)
    return names


def other_classes(
    cfg: Config, checkpoint: Mapping[str, Any], own: Sequence[str] | None
) -> list[str]:
    """The checkpoint's class names, if they are known and are not `own` in the same order."""
    stated = stated_classes(cfg, checkpoint) or dataset_meta(checkpoint).get('classes') or ()
    if stated == 'config' or not own:
        return []
    names = list(map(str, stated))
    return [] if list(map(_loosely, names)) == [_loosely(str(name)) for name in own] else names


def _refuse_file_order(cfg: Config, names: Sequence[str], source: str) -> None:
    """mmdet's `CocoDataset` labels in its file's order, yet saves the names in `metainfo`'s."""
    for dataset, file in coco_datasets(cfg, ('train', 'test')):
        stated = (dataset.get('metainfo') or {}).get('classes')
        if not (isinstance(stated, list | tuple) and file.is_file()):
            continue
        named = [text_key(str(name)).strip() for name in names or stated]
        in_file = [c['name'] for c in CocoFile(file).categories if c['name'] in named]
        if in_file != [name for name in named if name in in_file]:
            raise UserError(
                f'The order of the classes in {source} is in doubt. `metainfo` has '
                f'{some(named, 8)}, but {file} has {some(in_file, 8)}, and a model trained with '
                "mmdet's own CocoDataset follows its file. If it was trained so, add this line to "
                f'the config:\n  checkpoint_classes = {json.dumps(in_file, ensure_ascii=False)}\n'
                f"If its outputs are in `metainfo`'s order, pass {_SAME_ORDER}."
            )
        return


def match_classes(runner: Runner, checkpoint: Mapping[str, Any], source: str) -> None:
    """Give the data of the loops that `runner` has built the labels that the checkpoint learned."""
    names = trained_classes(runner.cfg, checkpoint, source)
    if not names:
        return
    for split in 'train', 'val', 'test':
        loop = getattr(runner, f'_{split}_loop')
        if loop is None or isinstance(loop, Mapping):
            continue
        dataset = loop.dataloader.dataset
        if not (moved := follow_classes(dataset, names, source)):
            continue
        if setting := _by_position(runner.cfg, split, moved):
            raise UserError(
                f'{source} has its classes in another order than the config: {some(names, 8)}. '
                f'They cannot be matched by name, because {setting} relies on the order of the '
                "config. Put the config's classes in the checkpoint's order."
            )
        note = f"The {split} classes are matched by name to the checkpoint's: {some(names, 8)}."
        runner.logger.info(note)
        if split != 'train':
            loop.evaluator.dataset_meta = runner.visualizer.dataset_meta = dataset.metainfo


def _by_position(cfg: Config, split: str, moved: set[int]) -> str | None:
    """The name of a setting that would change its meaning if the labels in `moved` changed."""
    hooks = cfg.get('custom_hooks') if split == 'train' else None
    for hook in hooks or ():
        # A pipeline that takes over later would lack the step that relabels.
        switches = any(node.keys() & {'switch_pipeline', 'train_pipeline'} for node in nodes(hook))
        if switches or any(type_name(node) == 'SetAdaptiveMarginsHook' for node in nodes(hook)):
            return type_name(hook)
    for node in nodes([cfg.model, cfg.get(f'{split}_evaluator')]):
        if split == 'train' and node.get('class_weight') is not None:
            return '`class_weight`'
        if isinstance(node.get('ignore_index'), int) and node['ignore_index'] in moved:
            return '`ignore_index`'
        if 'num_stuff_classes' in node:
            return '`num_stuff_classes`'
        if node.get('ann_file') and type_name(node) != 'CocoFileMetric':
            return type_name(node)
    return None


def follow_classes(dataset: Any, names: Sequence[str], source: str) -> set[int]:
    """Relabel a built data set so that label i is `names[i]`. Returns the labels that changed."""
    moved: set[int] = set()
    for leaf in leaves(dataset):
        own = list(map(str, getattr(leaf, 'metainfo', {}).get('classes') or ()))
        labels = _labels(own, names, source)
        if changes := {old for old, new in enumerate(labels) if old != new}:
            moved |= changes
            leaf.pipeline.transforms.insert(0, LoadRelabelled(labels))
            leaf._metainfo.update(_reordered(leaf.metainfo, labels, names))
    if moved and isinstance(vars(dataset).get('_metainfo'), dict):  # a wrapper holds a copy
        dataset._metainfo.update(next(leaves(dataset)).metainfo)
    return moved


def _labels(own: Sequence[str], names: Sequence[str], source: str) -> list[int]:
    """The place in `names` of each of `own`."""
    for spelling in str, _loosely:
        places = {key: label for label, key in enumerate(_numbered(list(map(spelling, names))))}
        keys = _numbered(list(map(spelling, own)))
        unknown = [name for name, key in zip(own, keys, strict=True) if key not in places]
        if not unknown:
            return [places[key] for key in keys]
    only_numbered = all(name == str(label) for label, name in enumerate(names))
    if only_numbered and not any(map(str.isdecimal, own)):  # they have been given names since
        return list(range(len(own)))
    raise UserError(
        f'{source} does not know the class {some([repr(name) for name in unknown])}. It was '
        f'trained on {some(names, 8)}. Use a checkpoint that was trained on these classes. If they '
        f'were only renamed, and keep their order, pass {_SAME_ORDER}.'
    )


def _loosely(name: str) -> str:
    """The toolboxes' releases spell some names in two ways: 'traffic_light', 'bed '."""
    return text_key(name).replace('_', ' ').strip().casefold()


def _numbered(names: Sequence[str]) -> list[tuple[str, int]]:
    """A unique key for each name. ImageNet has two classes called 'crane'."""
    seen: Counter[str] = Counter()
    keys = []
    for name in names:
        keys.append((name, seen[name]))
        seen[name] += 1
    return keys


def _reordered(
    metainfo: Mapping[str, Any], labels: Sequence[int], names: Sequence[str]
) -> dict[str, Any]:
    """`metainfo`'s per-class lists in the new order, filled in for classes that it lacks."""
    unused_id = max(metainfo.get('category_ids') or [0]) + 1
    entries: dict[str, list[Any]] = {
        'palette': list(map(tuple, palette(len(names)).tolist())),
        'category_ids': list(range(unused_id, unused_id + len(names))),
    }
    entries = {k: new for k, new in entries.items() if isinstance(metainfo.get(k), list | tuple)}
    for key, new in entries.items():
        for label, value in zip(labels, metainfo[key], strict=False):
            new[label] = value
    return {**entries, 'classes': list(names)}
