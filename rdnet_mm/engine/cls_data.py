"""A user's class folders as an mmpretrain data set."""

from pathlib import Path
from typing import Any

from mmpretrain.datasets import BaseDataset
from mmpretrain.registry import DATASETS

from rdnet_mm.data.class_folders import find_class_folders, labelled


@DATASETS.register_module()
class ClassFolderDataset(BaseDataset):
    """The images under `data_root`, where label i is the folder called `metainfo['classes'][i]`.

    Args:
        split: 'train' or 'val'. Where the folder has no splits, `seed` draws them.
    """

    def __init__(self, split: str, seed: int = 0, **options: Any) -> None:
        self.split, self.seed = split, seed
        super().__init__(ann_file='', **options)

    def load_data_list(self) -> list[dict[str, Any]]:
        root = Path(self.data_root)
        splits, _ = find_class_folders(root, self.seed)
        files = labelled(splits[self.split], self.metainfo['classes'], root)
        return [{'img_path': str(root / file), 'gt_label': label} for file, label in files]
