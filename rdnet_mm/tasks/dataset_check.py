"""Read a built data set's files as its own pipeline does, and report what is wrong with them.

It goes by the keys that the loading steps write, not by the config's `Task`: one sample may hold
several kinds of label, and other toolboxes use the same keys.
"""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader
from tqdm import tqdm

from rdnet_mm.data.files import LeftOut
from rdnet_mm.data.images import size_mismatch
from rdnet_mm.data.labels import Labels
from rdnet_mm.data.pixel_counts import count_values
from rdnet_mm.errors import UserError, some
from rdnet_mm.tasks.crops import CropAround
from rdnet_mm.tasks.transforms import LoadImage, with_our_reader

QUICK_SAMPLES = 24
#: The quick check stops early once it has read this many pixels of a data set.
_QUICK_PIXELS = 2**29
_MOST_MASK_PIXELS = 2**27


@dataclass
class Findings:
    """`counts`: pixels, instances or images by class. `ignored`: ignored pixels or crowd boxes."""

    images: int = 0
    pixels: int = 0
    counts: Counter[int] = field(default_factory=Counter)
    ignored: int = 0
    masks: bool = False
    problems: list[str] = field(default_factory=list)

    def add(self, other: 'Findings') -> None:
        self.images += other.images
        self.pixels += other.pixels
        self.counts.update(other.counts)
        self.ignored += other.ignored
        self.masks |= other.masks
        self.problems += other.problems


def leaves(dataset: Any) -> Iterator[Any]:
    """The data sets that read files, from inside any wrappers."""
    inner = vars(dataset).get('datasets') or [vars(dataset).get(n) for n in ('dataset', '_dataset')]
    if not any(part is not None for part in inner):
        yield dataset
    for part in inner:
        if part is not None:
            yield from leaves(part)


def load(dataset: Any, index: int, cropped: bool = False) -> dict[str, Any]:
    """Run only the `Load*` steps of the pipeline on a sample, so that it is not augmented.

    Its 'img' has the file's own dtype and band order, if our reader can read it.

    Args:
        cropped: Also crop around a label, if the pipeline does.
    """
    results = dataset.get_data_info(index)
    stated = results.get('height'), results.get('width')
    for step in map(with_our_reader, (getattr(s, 'step', s) for s in dataset.pipeline.transforms)):
        if isinstance(step, LoadImage) and '://' not in str(results['img_path']):
            results['img'] = step.read(results['img_path'])
            results['img_shape'] = results['ori_shape'] = results['img'].shape[:2]
        elif type(step).__name__.startswith('Load'):
            results = _without_huge_masks(step, results)(results)
        elif cropped and isinstance(step, CropAround):
            results, stated = step.crop(results, on_label=True), (None, None)
        if all(stated) and 'img' in results and (size := results['img'].shape[:2]) != stated:
            raise UserError(size_mismatch(results['img_path'], size, 'its annotation', stated))
    return results


def _without_huge_masks(step: Any, results: dict[str, Any]) -> Any:
    """`step`, or a copy that loads only boxes if a mask for each object would fill the memory."""
    pixels = len(results.get('instances', ())) * np.prod(results.get('ori_shape', 0))
    if getattr(step, 'with_mask', False) and pixels > _MOST_MASK_PIXELS:
        step = copy(step)
        step.with_mask = False
    return step


def labels_of(results: dict[str, Any]) -> Labels:
    if 'gt_bboxes' in results:
        boxes = np.asarray(getattr(results['gt_bboxes'], 'tensor', results['gt_bboxes']))
        masks = results['gt_masks'].to_ndarray().astype(bool) if 'gt_masks' in results else None
        return Labels(classes=results['gt_bboxes_labels'], boxes=boxes, masks=masks)
    if 'gt_seg_map' in results:
        return Labels(pixels=results['gt_seg_map'])
    return Labels(classes=np.atleast_1d(results['gt_label']) if 'gt_label' in results else None)


@dataclass
class _Inspector:
    """A data set whose items are findings, so that a `DataLoader` can read in worker processes."""

    dataset: Any
    classes: int  # 0 if the config does not say
    ignore_index: int

    def __getitem__(self, index: int) -> Findings:
        info = self.dataset.get_data_info(index)
        files = [
            info[key] for key in ('img_path', 'seg_map_path') if isinstance(info.get(key), str)
        ]
        found = Findings(images=1)
        try:
            self._inspect(load(self.dataset, index), ' or '.join(files) or f'Sample {index}', found)
        except (UserError, FileNotFoundError) as error:
            found.problems.append(str(error))
        except Exception as error:  # each decoder fails in its own way
            found.problems.append(f'Cannot read {" or ".join(files)}: {error!r}')
        return found

    def _inspect(self, results: dict[str, Any], name: str, found: Findings) -> None:
        found.pixels = int(np.prod(results.get('ori_shape', 0)))
        if 'gt_bboxes_labels' in results:
            labels = results['gt_bboxes_labels']
            crowds = np.asarray(results.get('gt_ignore_flags', labels < 0), dtype=bool)
            found.counts.update(labels[~crowds].tolist())
            found.ignored = int(crowds.sum())
        elif isinstance(mask := results.get('gt_seg_map'), np.ndarray):
            name, size = results['seg_map_path'], results['img'].shape[:2]
            if mask.ndim != 2:
                raise UserError(f'{name} is in colour, and this config expects class numbers.')
            if mask.shape != size:
                raise UserError(size_mismatch(results['img_path'], size, name, mask.shape))
            found.counts.update(count_values(mask))
            found.ignored, found.masks = found.counts.pop(self.ignore_index, 0), True
        elif 'gt_label' in results:
            found.counts.update(np.ravel(results['gt_label']).tolist())
        if self.classes and (highest := max(found.counts, default=0)) >= self.classes:
            raise UserError(f'{name} has the label {highest}, past the {self.classes} classes.')


def audit(dataset: Any, classes: int, ignore_index: int, title: str | None) -> Findings:
    """Read all samples, with `title` on a progress bar. Without a title, read only a few."""
    found = Findings()
    for leaf in leaves(dataset):
        if not hasattr(leaf, 'get_data_info'):
            continue
        if not len(leaf):
            root = getattr(leaf, 'data_root', '')
            found.problems.append(f'{type(leaf).__name__} finds no usable image in {root}.')
        inspector: Any = _Inspector(leaf, classes, ignore_index)
        each: Iterable[Findings] = (inspector[i] for i in spread(len(leaf), QUICK_SAMPLES))
        if title:
            chunks = [[*range(i, min(i + 32, len(leaf)))] for i in range(0, len(leaf), 32)]
            workers = min(os.cpu_count() or 1, len(chunks), 16)
            loader = DataLoader(
                inspector, batch_sampler=chunks, num_workers=workers, collate_fn=list
            )
            flat = (item for chunk in loader for item in chunk)
            each = tqdm(flat, title, total=len(leaf), unit='image', disable=None)
        limit = np.inf if title else found.pixels + _QUICK_PIXELS
        for item in each:
            found.add(item)
            if found.pixels > limit:
                break
    if found.ignored and not found.counts:
        found.problems.append(
            'Every label is a crowd or an ignored value, so nothing would be learned. '
            '`rdnet-mm new` writes a config that reads such labels.'
        )
    elif found.ignored and found.masks and set(found.counts) == {0} and (classes == 2 or title):
        found.problems.append(
            f'The masks hold only 0 and {ignore_index}, which this config ignores, so nothing '
            'would be learned. `rdnet-mm new` writes a config that reads such masks.'
        )
    return found


def files_of(
    datasets: Mapping[str, Any],
) -> tuple[dict[str, list[str]], list[LeftOut], dict[str, str]]:
    """Each split's image files, all that was left out, and a classifier's class for each file."""
    files: dict[str, list[str]] = {split: [] for split in datasets}
    left_out: Counter[LeftOut] = Counter()
    classes = {}
    for split, dataset in datasets.items():
        for leaf in filter(lambda leaf: hasattr(leaf, 'get_data_info'), leaves(dataset)):
            left_out |= Counter(getattr(leaf, 'left_out', ()))  # splits may share a folder
            names = dict(enumerate(leaf.metainfo.get('classes') or ()))
            for info in map(leaf.get_data_info, range(len(leaf))):
                if isinstance(path := info.get('img_path'), str) and '://' not in path:
                    files[split].append(path)
                    if isinstance(label := info.get('gt_label'), int):
                        classes[path] = str(names.get(label, label))
    return files, list(left_out.elements()), classes


def spread(length: int, count: int) -> Sequence[int]:
    """Up to `count` indices, evenly spaced, since files are often sorted by class or scene."""
    return np.linspace(0, length - 1, min(count, length)).round().astype(int).tolist()


def class_mismatch(datasets: Sequence[Any]) -> str | None:
    """A message if mmpretrain's sorted numbering of class folders would give wrong labels."""
    found = [
        leaf for dataset in datasets for leaf in leaves(dataset) if hasattr(leaf, 'folder_to_idx')
    ]
    for leaf in found:
        folders, names = list(leaf.folder_to_idx), list(leaf.metainfo['classes'])
        if odd := sorted(set(folders) ^ set(found[0].folder_to_idx)):
            return (
                f'Only one of {found[0].img_prefix} and {leaf.img_prefix} has {odd[0]}/, so labels '
                'shift. Add empty folders for the missing classes, or write the config with '
                '`rdnet-mm new`.'
            )
        for folder, name in zip(folders, names, strict=False):
            if folder != name and folder in names:
                return (
                    f'The images in {Path(leaf.img_prefix, folder)} would be called {name!r}, '
                    'because mmpretrain numbers the folders in sorted order. List the classes in '
                    f'that order: {some(folders, 8)}. A checkpoint that was trained with the '
                    'present list has the same wrong names, and then needs '
                    '`--cfg-options checkpoint_classes=config`.'
                )
    return None
