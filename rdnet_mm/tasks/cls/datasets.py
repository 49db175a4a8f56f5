"""Classification data sets that mmpretrain lacks: a user's classified images, and iNaturalist."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmpretrain.datasets import BaseDataset
from mmpretrain.registry import DATASETS

from rdnet_mm.data.files import ANY_SUFFIX, list_files
from rdnet_mm.data.formats.classified import labelled, skip_classes, split_classified
from rdnet_mm.data.splits import choose_splits


@DATASETS.register_module()
class ClassFolderDataset(BaseDataset):
    """The images under `data_root`, where label i is the class called `metainfo['classes'][i]`.

    Args:
        split: 'train', 'val', 'test' or 'all'. Where the folder has no splits, `seed` draws two.
        drawn: The record of that draw, which `new` writes.
        label_files: The CSV files that give the classes. Without any, the folders' names do.
        label_values: What those files call each class, if not by its name.
        skipped_classes: Those whose images are left out. Any other unknown class is an error.
    """

    def __init__(
        self,
        split: str,
        seed: int = 0,
        drawn: str | None = None,
        label_files: Sequence[str] = (),
        label_values: Sequence[str] = (),
        skipped_classes: Sequence[str] = (),
        **options: Any,
    ) -> None:
        self.split, self.seed, self.drawn = split, seed, drawn
        self.label_files, self.label_values = label_files, label_values
        self.skipped_classes = set(skipped_classes)
        super().__init__(ann_file='', **options)

    def load_data_list(self) -> list[dict[str, Any]]:
        root = Path(self.data_root)
        files = list_files(root, ANY_SUFFIX)
        found = split_classified(root, files, self.label_files, self.seed, self.drawn)
        skip_classes(found, self.skipped_classes)
        chosen, self.origin = choose_splits(self.split, found.splits, found.source, root)
        values = self.label_values or self.metainfo['classes']
        labels = {
            image: label
            for split in chosen
            for image, label in labelled(found.splits[split], values, root).items()
        }
        scored = found.splits['unused'] if 'unused' in chosen else ()
        self.left_out = [entry for entry in found.left_out if entry.name not in scored]
        return [{'img_path': str(root / image), 'gt_label': labels[image]} for image in labels]


@DATASETS.register_module()
class INaturalist(BaseDataset):
    """The 2018 and 2019 competitions. `ann_file` gives each image one species."""

    def load_data_list(self) -> list[dict[str, Any]]:
        data = json.loads(Path(self.ann_file).read_bytes())
        species = sorted(data['categories'], key=lambda category: category['id'])
        self._metainfo['classes'] = [str(category['name']) for category in species]
        labels = {category['id']: label for label, category in enumerate(species)}
        files = {image['id']: image['file_name'] for image in data['images']}
        return [
            {
                'img_path': str(Path(self.data_root, files[a['image_id']])),
                'gt_label': labels[a['category_id']],
            }
            for a in data['annotations']
        ]
