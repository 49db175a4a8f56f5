"""Classification data sets that mmpretrain lacks: a user's class folders, and iNaturalist."""

import json
from pathlib import Path
from typing import Any

from mmpretrain.datasets import BaseDataset
from mmpretrain.registry import DATASETS

from rdnet_mm.data.formats.class_folders import find_class_folders, labelled
from rdnet_mm.data.splits import choose_splits


@DATASETS.register_module()
class ClassFolderDataset(BaseDataset):
    """The images under `data_root`, where label i is the folder called `metainfo['classes'][i]`.

    Args:
        split: 'train', 'val', 'test' or 'all'. Where the folder has no splits, `seed` draws two.
    """

    def __init__(self, split: str, seed: int = 0, **options: Any) -> None:
        self.split, self.seed = split, seed
        super().__init__(ann_file='', **options)

    def load_data_list(self) -> list[dict[str, Any]]:
        root = Path(self.data_root)
        splits, source = find_class_folders(root, self.seed)
        chosen, self.origin = choose_splits(self.split, splits, source, root)
        return [
            {'img_path': str(root / file), 'gt_label': label}
            for split in chosen
            for file, label in labelled(splits[split], self.metainfo['classes'], root)
        ]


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
