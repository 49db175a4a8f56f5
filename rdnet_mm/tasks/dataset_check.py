"""Read a built data set's files as its own pipeline does, and report what is wrong with them.

It goes by the keys that the loading steps write, not by the config's `Task`: one sample may hold
several kinds of label, and other toolboxes use the same keys.
"""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader
from tqdm import tqdm

from rdnet_mm.data.files import LeftOut
from rdnet_mm.data.images import size_mismatch
from rdnet_mm.data.pixel_counts import count_values
from rdnet_mm.errors import UserError, some
from rdnet_mm.tasks.raw_samples import RawLoader

QUICK_SAMPLES = 24
#: The quick check stops early once it has read this many pixels of a data set.
_QUICK_PIXELS = 2**29


@dataclass
class Findings:
    """What was found in some samples.

    Attributes:
        counts: The pixels, instances or images of each class.
        ignored: The ignored pixels or crowd boxes.
        files: The image files, each with its label if it has just one.
    """

    images: int = 0
    pixels: int = 0
    counts: Counter[int] = field(default_factory=Counter)
    ignored: int = 0
    masks: bool = False
    files: dict[str, int | None] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)

    def add(self, other: 'Findings') -> None:
        self.images += other.images
        self.pixels += other.pixels
        self.counts.update(other.counts)
        self.ignored += other.ignored
        self.masks |= other.masks
        self.files |= other.files
        self.problems += other.problems


def leaves(dataset: Any) -> Iterator[Any]:
    """The data sets that read files, from inside any wrappers."""
    inner = vars(dataset).get('datasets') or [vars(dataset).get(n) for n in ('dataset', '_dataset')]
    if not any(part is not None for part in inner):
        yield dataset
    for part in inner:
        if part is not None:
            yield from leaves(part)


class _Inspector:
    """A data set from lists of indices to findings, so that a `DataLoader`'s workers can read.

    Args:
        classes: How many the model has, or 0 if the config does not say.
    """

    def __init__(self, dataset: Any, classes: int, ignore_index: int) -> None:
        self.dataset, self.classes, self.ignore_index = dataset, classes, ignore_index
        self.load = RawLoader(dataset)

    def __getitem__(self, indices: Sequence[int]) -> Findings:
        found = Findings(images=len(indices))
        for index in indices:
            info = self.dataset.get_data_info(index)
            files = [f for f in map(info.get, ('img_path', 'seg_map_path')) if isinstance(f, str)]
            if files and '://' not in files[0]:
                label = info.get('gt_label')
                found.files[files[0]] = label if isinstance(label, int) else None
            try:
                self._inspect(self.load(info), ' or '.join(files) or f'Sample {index}', found)
            except (UserError, FileNotFoundError) as error:
                found.problems.append(str(error))
            except Exception as error:  # each decoder fails in its own way
                found.problems.append(f'Cannot read {" or ".join(files)}: {error!r}')
        return found

    def _inspect(self, results: dict[str, Any], name: str, found: Findings) -> None:
        found.pixels += prod(results.get('ori_shape', ()))
        labels: Any = ()  # a list of labels, or a count for each
        if 'gt_bboxes_labels' in results:
            labels = results['gt_bboxes_labels']
            crowds = np.asarray(results.get('gt_ignore_flags', labels < 0), dtype=bool)
            labels = labels[~crowds].tolist()
            found.ignored += int(crowds.sum())
        elif isinstance(mask := results.get('gt_seg_map'), np.ndarray):
            name, size = results['seg_map_path'], results['img'].shape[:2]
            if mask.ndim != 2:
                raise UserError(f'{name} is in colour, and this config expects class numbers.')
            if mask.shape != size:
                raise UserError(size_mismatch(results['img_path'], size, name, mask.shape))
            labels, found.masks = count_values(mask), True
            found.ignored += labels.pop(self.ignore_index, 0)
        elif 'gt_label' in results:
            labels = np.ravel(results['gt_label']).tolist()
        found.counts.update(labels)
        if self.classes and (highest := max(labels, default=0)) >= self.classes:
            raise UserError(f'{name} has the label {highest}, past the {self.classes} classes.')


def _read_all(inspector: Any, count: int, title: str) -> Iterator[Findings]:
    size = int(np.clip(count // 64, 1, 256))
    chunks = [range(i, min(i + size, count)) for i in range(0, count, size)]
    # A few images may be huge ones, and each worker would hold one.
    workers = min(os.cpu_count() or 1, count // 32, 16)
    with tqdm(desc=title, total=count, unit='image', disable=None) as progress:
        for found in DataLoader(inspector, None, sampler=chunks, num_workers=workers):
            progress.update(found.images)
            yield found


def _read_some(inspector: _Inspector, count: int) -> Iterator[Findings]:
    pixels = 0
    for index in spread(count, QUICK_SAMPLES):
        yield (found := inspector[[index]])
        if (pixels := pixels + found.pixels) > _QUICK_PIXELS:
            return


def audit(dataset: Any, classes: int, ignore_index: int, title: str | None) -> Findings:
    """Read all samples, with `title` on a progress bar. Without a title, read only a few."""
    found = Findings()
    for leaf in leaves(dataset):
        if not hasattr(leaf, 'get_data_info'):
            continue
        if not (count := len(leaf)):
            root = getattr(leaf, 'data_root', '')
            found.problems.append(f'{type(leaf).__name__} finds no usable image in {root}.')
        inspector = _Inspector(leaf, classes, ignore_index)
        for part in _read_all(inspector, count, title) if title else _read_some(inspector, count):
            found.add(part)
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


def left_out_of(datasets: Iterable[Any]) -> list[LeftOut]:
    """All that the data sets leave out. An entry that several of them share is given once."""
    left_out: Counter[LeftOut] = Counter()
    for leaf in (leaf for dataset in datasets for leaf in leaves(dataset)):
        left_out |= Counter(getattr(leaf, 'left_out', ()))
    return list(left_out.elements())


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
