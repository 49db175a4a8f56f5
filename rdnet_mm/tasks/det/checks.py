"""Keep a detector from being trained or scored wrongly on a user's labels."""

from collections.abc import Iterator, Mapping
from typing import Any

from mmengine.config import Config

from rdnet_mm.cfg.walk import datasets, has_mask_head, nodes, type_name
from rdnet_mm.data.boxes import most_in_window
from rdnet_mm.data.formats.coco import COCO_LIMIT
from rdnet_mm.data.tiles import Tiles
from rdnet_mm.tasks.dataset_check import leaves

_OWN_TYPES = {'CocoFileDataset', 'ObjectFolderDataset'}


def use_safe_coco_types(loader: Any, metrics: list[Any]) -> None:
    """Read and score local COCO files with our classes, which match categories by name."""
    for dataset in datasets(loader):
        path = f'{dataset.get("data_root")}{dataset.get("ann_file")}'
        is_local = not dataset.get('backend_args') and '://' not in path
        if type_name(dataset) == 'CocoDataset' and is_local:
            dataset['type'] = 'mmdet.CocoFileDataset'
    for node in nodes(loader['dataset']):
        if type_name(node) == 'ConcatDataset' and _OWN_TYPES & _types({'dataset': node}):
            # Labels are matched by name, so each file may have its own ids.
            ignored = node.get('ignore_keys') or []
            ignored = [ignored] if isinstance(ignored, str) else ignored
            node['ignore_keys'] = list(dict.fromkeys([*ignored, 'category_ids']))
    for metric in metrics:
        if type_name(metric) == 'CocoMetric' and _types(loader) <= _OWN_TYPES:
            metric['type'] = 'mmdet.CocoFileMetric'


def _types(loader: Mapping[str, Any]) -> set[str]:
    return set(map(type_name, datasets(loader)))


def data_problems(cfg: Config, split: str, dataset: Any) -> Iterator[str]:
    for leaf in leaves(dataset):
        if hasattr(leaf, 'label_source'):
            yield from getattr(leaf, 'problems', ())
    yield from _lacks_outlines(cfg, split, dataset)
    if split != 'train':
        yield from _low_detection_limit(cfg, dataset)


def _lacks_outlines(cfg: Config, split: str, dataset: Any) -> Iterator[str]:
    """Masks cannot be learned from, or scored against, a file that is mostly boxes."""
    asked = [metric.get('metric') or () for metric in nodes(cfg.get(f'{split}_evaluator'))]
    if has_mask_head(cfg) if split == 'train' else any('segm' in kinds for kinds in asked):
        for leaf in leaves(dataset):
            if 2 * getattr(leaf, 'maskless', 0) > getattr(leaf, 'objects', 0):
                fix = (
                    'Use a config with no mask head, as `rdnet-mm new` writes for such data.'
                    if split == 'train'
                    else f'To score the boxes, pass `--cfg-options {split}_evaluator.metric=bbox`.'
                )
                yield (
                    f'{leaf.maskless:,} of the {leaf.objects:,} objects in {leaf.label_source[0]} '
                    f'have a box but no outline, and this config needs masks. {fix}'
                )


def _low_detection_limit(cfg: Config, dataset: Any) -> Iterator[str]:
    """A detector's `max_per_img` suits COCO, and would drop correct detections in a crowd."""
    most = max(getattr(leaf, 'most_objects', 0) for leaf in leaves(dataset))
    model = cfg.model.get('module') or cfg.model  # under --tta, the detector is inside
    tiles = (model.get('test_cfg') or {}).get('tiles')
    if tiles and most > COCO_LIMIT:  # the limit then applies to each tile
        most = most_in_window(_centres(dataset), Tiles.read(tiles).crop_size)
    if most <= COCO_LIMIT:
        return
    # A DETR cannot find more objects than it has queries, whatever the limit.
    needed = min([most, *(node['num_queries'] for node in nodes(model) if node.get('num_queries'))])
    low = list(_limits_below(needed, model.get('test_cfg'), 'model.test_cfg'))
    low = low or list(_limits_below(needed, cfg.get('tta_model'), 'tta_model'))
    if not low:
        return
    raised = ' '.join(f'{name}={2 * most if needed == most else needed}' for name in low)
    yield (
        f'{"A tile" if tiles else "An image"} has {most:,} objects, more than the model may keep, '
        'so objects that it finds would count as missed. Raise the limit in the config, or pass '
        f'`--cfg-options {raised}`.'
    )


def _centres(dataset: Any) -> Iterator[list[tuple[float, float]]]:
    """The (x, y) of each image's objects."""
    for leaf in leaves(dataset):
        for index in range(len(leaf)):
            instances = leaf.get_data_info(index).get('instances', ())
            boxes = (instance['bbox'] for instance in instances if not instance['ignore_flag'])
            yield [((x1 + x2) / 2, (y1 + y2) / 2) for x1, y1, x2, y2 in boxes]


def _limits_below(count: int, settings: Any, name: str) -> Iterator[str]:
    """The dotted names of the limits on an image's detections that are below `count`."""
    for key, value in settings.items() if isinstance(settings, Mapping) else ():
        if key in ('max_per_img', 'max_per_image') and 0 < value < count:
            yield f'{name}.{key}'
        yield from _limits_below(count, value, f'{name}.{key}')
