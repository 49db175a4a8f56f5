import hashlib
import shutil
from pathlib import Path

import pytest
from mmpretrain.registry import DATASETS

from rdnet_mm.data.shapes import CLASSES
from rdnet_mm.data.survey import Hints, survey
from rdnet_mm.errors import UserError

ROOT = Path('data')


@pytest.fixture(autouse=True)
def _data(demos):
    shutil.copytree(demos['cls'].root, ROOT)


def labelled_folders(found, split, root=ROOT):
    options = dict(data_root=str(root), metainfo=dict(classes=found.classes))
    dataset = DATASETS.build(dict(found.arguments[split], type='ClassFolderDataset', **options))
    infos = map(dataset.get_data_info, range(len(dataset)))
    return [(Path(info['img_path']), found.classes[info['gt_label']]) for info in infos]


def test_a_class_missing_from_validation_shifts_no_label():
    shutil.rmtree(ROOT / 'val/disc')
    found = survey(ROOT, Hints())
    labelled = labelled_folders(found, 'val')
    assert found.classes == list(CLASSES) and {name for _, name in labelled} == set(CLASSES[1:])
    assert all(path.parent.name == name for path, name in labelled)


def test_a_folder_with_no_splits_is_split_within_each_class():
    root = ROOT / 'train'
    (root / 'disc').rename(root / 'train')
    (root / 'square').rename(root / 'mask')
    found = survey(root, Hints())
    train, val = (labelled_folders(found, split, root) for split in ('train', 'val'))
    assert found.task == 'cls' and {name for _, name in val} == {'mask', 'train', 'triangle'}
    assert len({*train, *val}) == len(train) + len(val) == 12


def test_a_test_split_validates_when_there_is_no_other():
    (ROOT / 'val').rename(ROOT / 'Test')
    assert survey(ROOT, Hints()).val_source == 'test'


def test_a_class_that_only_validation_has_is_named():
    (ROOT / 'val/disc').rename(ROOT / 'val/disk')
    with pytest.raises(UserError, match=r'val/disk/.* is not one of the classes'):
        survey(ROOT, Hints())


def test_a_loose_image_does_not_turn_the_splits_into_classes():
    shutil.copy(next(ROOT.glob('val/*/*')), ROOT / 'val/loose.png')
    with pytest.raises(UserError, match=r'val/loose\.png'):
        survey(ROOT, Hints())


@pytest.mark.parametrize(
    'folders',
    [
        ('train', 'eval'),
        ('TrainImages', 'TestImages'),
        ('a/train', 'a/val'),
        ('x_train/x_train', 'x_test/x_test'),
    ],
)
def test_split_folders_as_people_name_and_unzip_them(folders):
    for old, new in zip(('train', 'val'), folders, strict=True):
        shutil.copytree(ROOT / old, Path('moved', new))
    found = survey(Path('moved'), Hints())
    assert found.classes == list(CLASSES) and found.images == dict(train=12, val=9)


def test_an_unlabelled_test_folder_is_left_out():
    shutil.copytree(ROOT / 'val/disc', ROOT / 'test')
    assert survey(ROOT, Hints()).images == dict(train=12, val=9)


def test_variants_of_a_data_set_are_not_its_classes():
    (ROOT / 'train').rename(ROOT / 'colour')
    (ROOT / 'val').rename(ROOT / 'grey')
    with pytest.raises(UserError, match='holds the folders square, triangle'):
        survey(ROOT, Hints())
    assert survey(ROOT, Hints(classes=['grey', 'colour'])).classes == ['grey', 'colour']


def test_each_file_outside_the_class_folders_is_named():
    shutil.copy(next(ROOT.glob('val/*/*')), ROOT / 'cover.png')
    (ROOT / 'train/disc/scan.dcm').touch()
    shutil.copytree(ROOT / 'val/disc', ROOT / 'test/unknown')
    found = survey(ROOT, Hints())
    tests = {path.relative_to(ROOT).as_posix() for path in ROOT.glob('test/*/*')}
    assert {entry.name for entry in found.left_out} == {'cover.png', 'train/disc/scan.dcm', *tests}
    assert found.images == dict(train=12, val=9)


def test_a_whole_split_is_not_dropped_unasked():
    (ROOT / 'train').rename(ROOT / 'test')
    with pytest.raises(UserError, match='there is no training split'):
        survey(ROOT, Hints())
    assert len(survey(ROOT, Hints(skip_unlabelled=True)).left_out) == 9


def test_a_config_with_no_record_keeps_the_files_and_the_draw_of_the_first_release():
    root = ROOT / 'train'
    found = survey(root, Hints())
    found.arguments = {split: dict(split=split) for split in ('train', 'val')}
    expected = set()
    for name in CLASSES:
        files = [f'{name}/{path.name}' for path in (root / name).iterdir()]
        expected.add(root / min(files, key=lambda f: hashlib.sha256(f'0:{f}'.encode()).digest()))
        for i in range(8):
            shutil.copy(root / files[0], root / name / f'{i}.jfif')
    assert {path for path, _ in labelled_folders(found, 'val', root)} == expected
    assert len(labelled_folders(found, 'train', root)) == 9
